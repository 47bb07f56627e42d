"""What a diagnosis finds out."""

import time
from collections.abc import Generator
from dataclasses import dataclass, field

from memleak.model.results import Resource, Site

# No phase of a diagnosis runs further steps for longer than this.
PHASE_SECONDS = 5.0


@dataclass(frozen=True)
class Bound:
    """The growth sits in a container that will stop growing."""

    container: str
    items: int
    capacity: int


@dataclass
class Evidence:
    sites: list[Site] = field(default_factory=list)
    retainers: list[str] = field(default_factory=list)
    is_named: bool = False  # some retainer starts at a name
    hint: str | None = None
    bound: Bound | None = None
    resource: Resource | None = None  # where the diagnosis knows better than the series
    per_step: float = 0  # the growth at `sites`
    ignored_sites: list[Site] = field(default_factory=list)
    ignored_per_step: float = 0
    failure: str | None = None


# An investigation yields whenever it needs the workload to take a step, and is sent whether one was taken.
Investigation = Generator[None, bool, Evidence]


def take_steps(count: int, seconds: float = PHASE_SECONDS) -> Generator[None, bool, int]:
    """Ask for up to `count` steps, and return how many were taken."""
    deadline = time.monotonic() + seconds
    taken = 0
    while taken < count and (taken == 0 or time.monotonic() < deadline) and (yield):
        taken += 1
    return taken
