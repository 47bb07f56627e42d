"""What `fit` measured with a change made to the job. The field names are those of the JSON form."""

from dataclasses import dataclass

EXPANDABLE_SEGMENTS, FUSED, RELEASE = "expandable-segments", "fused-optimizer", "release"
CHECKPOINTING, OFFLOAD, BF16 = "checkpointing", "offload-activations", "bf16"
EIGHT_BIT, SHARD = "8bit-optimizer", "shard"
# The least intrusive comes first.
REMEDIES = (EXPANDABLE_SEGMENTS, FUSED, RELEASE, CHECKPOINTING, OFFLOAD, BF16, EIGHT_BIT, SHARD)
CHANGE_RESULTS = frozenset({BF16, EIGHT_BIT})  # by more than the order of a sum does
CARD_COUNT = "<cards>"  # stands in a line for the number of cards, until that is known


@dataclass(frozen=True, kw_only=True)
class Change:
    how: str  # the line to write
    peak_bytes: int
    needed_bytes: int
    fits: bool
    changes_results: bool
    largest_fit: int | None = None  # with --vary, unless no value fits
    cards: int = 1


@dataclass(frozen=True, kw_only=True)
class Remedy(Change):
    name: str


@dataclass(frozen=True, kw_only=True)
class RemedyPlan(Change):
    """The least intrusive remedies that fit together. Its `how` has a line for each."""

    names: list[str]
