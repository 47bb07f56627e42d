"""A diagnosis in progress. It is a generator, since memleak may not own the loop that takes the steps."""

import time
from collections import Counter
from collections.abc import Callable, Generator

from memleak.capture.records import Evidence
from memleak.system.stacks import Stack

# No phase of a diagnosis runs further steps for longer than this.
PHASE_SECONDS = 5.0

# An investigation yields whenever it needs the workload to take a step, and is sent whether one was taken.
Investigation = Generator[None, bool, Evidence]
Gains = Generator[None, bool, tuple[int, Counter[Stack]]]  # the steps taken, and what each stack gained
Collect = Callable[[], None]  # runs the cycle collector


def take_steps(
    count: int, seconds: float = PHASE_SECONDS, until: Callable[[], bool] = bool
) -> Generator[None, bool, int]:
    """Ask for up to `count` steps, and return how many were taken."""
    deadline = time.monotonic() + seconds
    taken = 0
    while taken < count and (taken == 0 or time.monotonic() < deadline) and not until() and (yield):
        taken += 1
    return taken
