"""Which lines hold the most at a peak."""

from collections import Counter

from memleak.diagnosis.sites import Places
from memleak.probes.base import TensorProbe
from memleak.results import Site
from memleak.stacks import Stack

_GPU_PEAK_STEPS = 8  # a GPU's history takes host memory, which hides native leaks while it is on


class PeakTracer:
    """Notes which lines hold the most at each peak, for findings about a limit or a regression."""

    def __init__(self, probe: TensorProbe) -> None:
        self._probe = probe
        self._places = Places()
        self._by_metric: dict[str, dict[Stack, int]] = {}
        self.is_tracing = True
        probe.start_tracing()

    @property
    def tracing_grows_heap(self) -> bool:
        return self.is_tracing and self._probe.tracing_grows_heap

    def after_step(self, step: int) -> None:
        if step == 0:
            self._by_metric["setup_peak_bytes"] = self._probe.bytes_at_peak()
        elif step == _GPU_PEAK_STEPS and self.tracing_grows_heap:
            self.close()

    def close(self) -> None:
        if self.is_tracing:
            self.is_tracing = False
            try:
                peak, resident = self._probe.bytes_at_peak(), self._probe.bytes_by_stack()
            finally:
                self._probe.stop_tracing()
            rise = Counter(peak) - Counter(resident)
            self._by_metric |= {
                "peak_bytes": peak,
                "resident_bytes": resident,
                "step_peak_bytes": rise or peak,
            }

    def sites(self, metric: str) -> list[Site]:
        return self._places.sites(self._places.group(self._by_metric.get(metric, {})))
