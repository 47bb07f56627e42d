"""Diagnoses heap growth that comes too seldom to trace, such as once an epoch."""

import contextlib
from collections.abc import Callable, Generator

from memleak.agent.diagnosis.investigation import Investigation
from memleak.agent.diagnosis.lines import changes_by_line
from memleak.agent.diagnosis.paths import length_of
from memleak.agent.diagnosis.sites import blame
from memleak.agent.diagnosis.walk import drop_copies_of_locals
from memleak.agent.diagnosis.weights import Weights, add_growing_holders, weigh
from memleak.analysis.growth import Suspect
from memleak.capture.records import Evidence
from memleak.model.places import Places

_PERIODS = 1.5  # to wait for the next rise
_RISE_SHARE = 1 / 4  # that a holder or a line must account for


class SeldomGrowth:
    """Weighs the names, compares them at a later diagnosis, and then waits for the line of one rise."""

    def __init__(self) -> None:
        self._before: tuple[int, Weights] | None = None
        self.waiting: Generator[None, bool, None] | None = None  # it leaves the heaps as they are

    def investigate(
        self, suspect: Suspect, step: int, workload: object, places: Places, read: Callable[[], int]
    ) -> Investigation:
        """`read` returns the heap's bytes."""
        yield from ()
        evidence, rise = Evidence(), suspect.trend.per_step * (suspect.trend.period or suspect.trend.gap)
        if self._before is None or self._before[0] > step:
            self._before = (step, weigh(workload, into_libraries=False))
        elif (holding := add_growing_holders(evidence, self._before[1], workload, _RISE_SHARE * rise)).paths:
            evidence.holders.is_plain = holding.is_plain
            evidence.resource = "python" if holding.is_plain else None
            holder = holding.paths[0].things[-1]
            if length_of(holder):  # which costs less to read, and has no noise
                read, least = (lambda: length_of(holder) or 0), 1.0
            else:
                least = _RISE_SHARE * rise
            self.waiting = self._wait(evidence, suspect, places, read, least, workload)
            next(self.waiting, None)
        return evidence

    def _wait(
        self,
        evidence: Evidence,
        suspect: Suspect,
        places: Places,
        read: Callable[[], int],
        least: float,
        workload: object,
    ) -> Generator[None, bool, None]:
        start, period = read(), suspect.trend.period or int(suspect.trend.gap)
        try:
            count = int(_PERIODS * suspect.trend.gap)
            _, gained = yield from changes_by_line(
                count, read, float("inf"), until=lambda: read() - start >= least
            )
        finally:
            self.waiting = None
            drop_copies_of_locals(workload)
        line, gain = max(gained.items(), key=lambda item: item[1], default=((), 0))
        if gain >= least:
            sizes = places.group({line: round(suspect.trend.per_step * period)})
            blame(places, evidence, sizes, period)

    def advance(self, *, has_stepped: bool) -> None:
        if self.waiting:
            with contextlib.suppress(StopIteration):
                self.waiting.send(has_stepped)
