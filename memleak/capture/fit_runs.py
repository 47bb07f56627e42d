"""What a run of `fit` is told, and what each of its ranks tells in return. Neither outlives the command."""

import enum
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path

from memleak.system.files import replacing

IMPORTS = "MEMLEAK_FIT_IMPORTS"  # has the statements that the fork server is to run, as JSON
_SETTLING_STEPS = 32  # steps that are alike may go on fragmenting the card for some time


class Length(enum.Enum):
    """How far a run goes, where that is no number of steps."""

    SHORT = enum.auto()  # `--warmup` and `--steps`
    LONG = enum.auto()  # until the job ends, has shown all that it has, or `--max-time` is up


@dataclass(frozen=True)
class Order:
    folder: Path  # for the accounts
    short_steps: int  # with the warm-up
    length: Length | int = Length.SHORT
    kept_free: int = 0  # of a real card. An emulated one is made smaller instead
    bytes_per_communicator: int = 0
    peak_limit: float | None = None
    remedies: frozenset[str] | None = None  # to apply. With an empty set, all that would apply are reported


@dataclass(frozen=True)
class Refusal:
    """The moment at which the allocator gave up."""

    device: int
    requested: int
    allocated: int
    stranded: int  # of the room, what was neither allocated nor free


@dataclass
class Account:
    room: int = 0  # of the card, or 0 if CUDA never started
    refusal: Refusal | None = None
    highest: int = 0  # the most of the card that was taken. Only an emulated one lets that exceed the room
    communicator_bytes: int = 0  # the part of that which was left to NCCL
    full_at: int | None = None  # the step in which the room or the limit was exceeded, counted from 1
    requests: Path | None = None  # has what an emulated card's allocator was asked for
    expandable_setting: str | None = None  # what switches expandable segments on, unless they are

    steps: int = 0  # with the warm-up
    all_steps: int = 0  # with those of another kind that was counted before
    step_sizes: set[tuple[int, int]] = field(default_factory=set)  # bytes and blocks that they allocated
    enough: Length | int = Length.SHORT  # to see all of the memory that this run has seen
    is_whole: bool = False  # the job ended by itself
    has_trained: bool = False  # an optimizer has stepped
    was_interrupted: bool = False  # in the middle of a step, since the time was up
    covers: str = ""  # completes "The answer covers"
    unseen: list[str] = field(default_factory=list)
    unknown_shapes: list[str] = field(default_factory=list)  # lines at which an unknown value decided one

    offers: dict[str, str] = field(default_factory=dict)  # the line to write, for each remedy that applies
    host_bytes: int = 0  # the most that the process has held

    @property
    def settled(self) -> Length | int:
        """The length of a run that also lets the allocator's blocks settle as far as they did in this one."""
        if self.enough is Length.LONG:
            return self.enough
        return max(0 if self.enough is Length.SHORT else self.enough, min(self.all_steps, _SETTLING_STEPS))

    def write(self, folder: Path, rank: int) -> None:
        with replacing(folder / f"{rank}-{os.getpid()}.account", is_durable=False) as temporary:
            temporary.write_bytes(pickle.dumps(self))


def read_accounts(folder: Path) -> list[Account]:
    """Return them in the order of their ranks, without those of a command's launchers."""
    paths = sorted(folder.glob("*.account"), key=lambda path: [*map(int, path.stem.split("-"))])
    accounts: list[Account] = [pickle.loads(path.read_bytes()) for path in paths]
    accounts.sort(key=lambda one: not one.all_steps)
    return [one for one in accounts if one.all_steps or one.room] or accounts
