"""The time that counts against a run."""

import sys
import time

from memleak.agent.probes.operators import load_seconds

# Later compilations count, or a workload that compiles on every step would never be stopped.
_FREE_STEPS = 32


def own_time() -> float:
    """Return monotonic seconds that stand still while memleak builds a library."""
    return time.monotonic() - load_seconds()


def _compile_seconds() -> float:
    totals = getattr(sys.modules.get("torch._dynamo.utils"), "calculate_time_spent", None)
    return float(totals().get("total_wall_time", 0)) if totals else 0


class Clock:
    """Counts seconds from its creation, less those in which torch.compile worked on the first steps."""

    def __init__(self) -> None:
        self._start, self._compiled_before, self._compiled = own_time(), _compile_seconds(), 0.0
        self._cpu_start = time.process_time()

    def cpu_seconds(self) -> float:
        return time.process_time() - self._cpu_start

    def read(self, steps_taken: int) -> float:
        if steps_taken <= _FREE_STEPS:
            self._compiled = max(0, _compile_seconds() - self._compiled_before)
        return max(0, own_time() - self._start - self._compiled)
