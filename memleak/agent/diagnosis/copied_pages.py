"""Finds the lines at which a forked process copies its parent's pages."""

import resource
import sys
from collections import Counter
from collections.abc import Callable

from memleak.agent.diagnosis.investigation import PHASE_SECONDS, Gains
from memleak.agent.diagnosis.lines import changes_by_line
from memleak.system.stacks import stack_of

_TRACING_BYTES = 64 * 1024  # more than the tracing itself copies at one line


def copying_lines(read: Callable[[], int], per_step: float) -> Gains:
    """`read` takes milliseconds for each GiB, so the time may last for only a part of a large batch."""
    steps, gained = yield from changes_by_line(2, _after_faults(read), PHASE_SECONDS)
    least = 0.25 * per_step * steps
    # The parent's lines are still on the stack, and get what the child's libraries copy.
    inherited = stack_of(sys._getframe())
    large = {line: size for line, size in gained.items() if size > min(least, _TRACING_BYTES)}
    own = {line: size for line, size in large.items() if line[0] not in inherited}
    return steps, Counter(own or {line: size for line, size in large.items() if size > least})


def _after_faults(read: Callable[[], int]) -> Callable[[], int]:
    """Read again only after a page fault, without which no page is copied."""
    faults, level = -1, 0

    def read_if_changed() -> int:
        nonlocal faults, level
        if faults != _page_faults():
            level, faults = read(), _page_faults()
        return level

    return read_if_changed


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
