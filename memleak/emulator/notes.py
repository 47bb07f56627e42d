"""What the emulator left out in this process, as a result tells it."""

import ctypes
import enum
import os
import sys
import threading
from collections import Counter

from memleak.model import routine_notes
from memleak.model.results import Values
from memleak.model.units import format_bytes
from memleak.system.stacks import is_harness_file, is_user_file, stack_of

_SHOWN = 4  # subjects in one note


class Omission(enum.IntEnum):
    """The kinds of note, numbered as in the driver's emulator.h."""

    SKIPPED = 0
    NOT_COMPUTED = 1
    UNKNOWN_READ = 2  # an unknown value decided a branch
    REFUSED = 3
    WORKSPACE = 4
    GUESSED = 5
    MANAGED = 6
    HEURISTIC = 7  # the subject of these two is a convolution's margin of error, in bytes
    ESTIMATED = 8
    INHERITED = 9  # an operator was given a value that was unknown already
    PLAUSIBLE = 10  # made-up indices decided a shape or went to the host, at this line
    UNKNOWN_SHAPE = 11  # any other unknown value decided a shape, at this line
    QUIET_READ = 12  # an unknown value went to the host, and was not seen to decide anything


Omissions = Counter[tuple[Omission, str]]  # how often each operator, call or line was concerned

_SENTENCES = {
    Omission.UNKNOWN_SHAPE: "A value that the emulator had not computed decided a shape at {}. "
    "A real GPU may need more memory there.",
    Omission.UNKNOWN_READ: "A value that the emulator had not computed was read at {}. "
    "If the program branches on it, a real GPU may take another path.",
    Omission.PLAUSIBLE: "The emulator made up evenly spread indices for scores that it had not computed, "
    "and the program used them at {}. A real run may spread them less evenly.",
    Omission.SKIPPED: routine_notes.SKIPPED_VALUES,
    Omission.NOT_COMPUTED: "The emulator cannot compute {}, so the values that follow are unknown.",
    Omission.REFUSED: "The emulator refused calls that it does not model: {}.",
    Omission.WORKSPACE: "The emulator does not model the workspace of {}, so a real card's peak may differ.",
    Omission.GUESSED: "The temporaries of {} are only approximate, and may be larger on a real card.",
    Omission.MANAGED: "Managed memory was allocated at {}. It counts as managed_bytes, and in no peak: "
    "a real driver pages it out when the card is full.",
}


def read_omissions() -> Omissions:
    """Return the driver's record since the process began."""
    read = ctypes.CDLL(None).memleak_emulator_notes
    read.argtypes, read.restype = [ctypes.c_char_p, ctypes.c_size_t], ctypes.c_size_t
    buffer = ctypes.create_string_buffer(4096)
    while (size := read(buffer, len(buffer))) > len(buffer):
        buffer = ctypes.create_string_buffer(1 << size.bit_length())
    fields = os.fsdecode(buffer.raw[:size]).split("\0")[:-1]
    rows = zip(fields[::3], fields[1::3], fields[2::3], strict=True)
    return Counter({(Omission(int(kind)), subject): int(count) for kind, count, subject in rows})


def add_note(kind: Omission, subject: str) -> None:
    """Add to the driver's record."""
    ctypes.CDLL(None).memleak_emulator_note(int(kind), os.fsencode(subject))


def values_of(omissions: Omissions) -> Values:
    """Return a result's `values`."""
    kinds = {kind for kind, _ in omissions}
    if kinds & {Omission.UNKNOWN_READ, Omission.UNKNOWN_SHAPE, Omission.PLAUSIBLE}:
        return "unknown-read"
    left_out = {Omission.SKIPPED, Omission.NOT_COMPUTED, Omission.INHERITED, Omission.QUIET_READ}
    # A caller may ignore a refusal, and go on as if the call had done its work.
    return "partial" if kinds & left_out or Omission.REFUSED in kinds else "exact"


def describe(omissions: Omissions) -> list[str]:
    """Return one note for each kind of omission, naming its most frequent subjects."""
    notes = []
    for kind, sentence in _SENTENCES.items():
        subjects = [subject for (other, subject), _ in omissions.most_common() if other == kind]
        shown = subjects if kind == Omission.REFUSED else subjects[:_SHOWN]
        if shown:
            rest = f" and {len(subjects) - len(shown)} more" if shown != subjects else ""
            notes.append(sentence.format(", ".join(shown) + rest))
    if margin := convolution_margin(omissions):
        is_estimated = any(kind == Omission.ESTIMATED for kind, _ in omissions)
        source = "estimates, since cuDNN could not be asked" if is_estimated else "from cuDNN's heuristics"
        notes.append(
            f"The workspaces of convolutions are {source}. "
            f"A real card may choose other engines, so allow {format_bytes(margin)} either way on a peak."
        )
    return notes


def convolution_margin(omissions: Omissions) -> int:
    """Return by how many bytes the workspace of one convolution may differ on a real card."""
    kinds = (Omission.HEURISTIC, Omission.ESTIMATED)
    return max((int(subject) for kind, subject in omissions if kind in kinds), default=0)


def current_line() -> str:
    """Return the user's line that is running. The driver calls this when an unknown value is read."""
    frames = stack_of(sys._getframe().f_back)
    if not any(is_user_file(file) for file, _, _ in frames):
        # The backward pass has a thread of its own, for which the main thread waits.
        frames += stack_of(sys._current_frames().get(threading.main_thread().ident or 0))
    stack = [entry for entry in frames if not is_harness_file(entry[0])]
    file, line, _ = next((entry for entry in stack if is_user_file(entry[0])), stack[0])
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"
