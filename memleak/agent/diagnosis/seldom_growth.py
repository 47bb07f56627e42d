"""Diagnoses heap growth that comes too seldom to trace, such as once an epoch."""

from memleak.agent.diagnosis.investigation import Investigation
from memleak.agent.diagnosis.weights import Weights, add_growing_holders, weigh
from memleak.analysis.growth import Suspect
from memleak.capture.records import Evidence


class SeldomGrowth:
    """Weighs the names once, and compares them at each later diagnosis. The steps between run untraced."""

    def __init__(self) -> None:
        self._before: tuple[int, Weights] | None = None

    def investigate(self, suspect: Suspect, step: int, workload: object) -> Investigation:
        yield from ()
        evidence, rise = Evidence(), suspect.trend.per_step * suspect.trend.gap
        if self._before is None or self._before[0] > step:
            self._before = (step, weigh(workload, into_libraries=False))
        elif (holding := add_growing_holders(evidence, self._before[1], workload, rise / 4)).paths:
            evidence.is_plain = holding.is_plain
            evidence.resource = "python" if holding.is_plain else None
        return evidence
