"""The notes that ask for no action. Every report file has them, and the terminal only with --verbose."""

import re

COUNTED = "Counted {}."
MAY_BE_A_CACHE = "A cache that takes over {} steps to fill would look the same."
SAME_CAUSE = "{} also grows, by {}, most likely from the same cause."
STEPS_OF_A_CHILD = "The steps and the metrics are those of {}."
ON_SIM = "Measured on sim, a simulated device with real values and byte counts but no allocator cache."
EMULATED_CARD = "The card was an emulated {}."
SKIPPED_VALUES = (
    "The emulator skipped {}, and all that depends on the results. "
    "Their memory is still counted. --values all computes them."
)
PLAN_COVERS = "The run of the plan covers {}."
ROOM = "The allocator had {} of the card to itself."
HEADROOM = "{} of the card's {} was left for the CUDA context and libraries{}. --headroom changes that."

_ALL = (
    MAY_BE_A_CACHE, SAME_CAUSE, STEPS_OF_A_CHILD, ON_SIM, EMULATED_CARD, SKIPPED_VALUES, ROOM, HEADROOM,
    # These two are routine only in their usual case.
    COUNTED.format("optimizer steps"), PLAN_COVERS.format("the whole job, {}"),
)  # fmt: skip


def includes(note: str) -> bool:
    """A result keeps its notes as text, so they are recognised by their wording."""
    return any(re.fullmatch(".*".join(map(re.escape, one.split("{}"))), note) for one in _ALL)
