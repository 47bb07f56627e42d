"""Which lines hold the most at a peak."""

from collections import Counter

from memleak.agent.probes import registry
from memleak.agent.probes.base import Meter, TensorProbe
from memleak.agent.probes.cuda_history import history
from memleak.agent.probes.heap import native_heap_reader
from memleak.model.places import Places
from memleak.model.site import Site
from memleak.system.stacks import Stack

# Reading a GPU's history takes a snapshot, and under a leak every step sets a record.
_WORTH_A_SNAPSHOT = 1.01


class _HostPeaks:
    """The stacks at the peaks of a probe that keeps them itself."""

    def __init__(self, probe: TensorProbe) -> None:
        self._probe = probe
        self.by_metric: dict[str, dict[Stack, int]] = {}
        probe.start_tracing()

    def after_step(self, step: int) -> None:
        if step == 0:
            self.by_metric["setup_peak_bytes"] = self._probe.bytes_at_peak()

    def close(self) -> None:
        try:
            self.by_metric["peak_bytes"] = self._probe.bytes_at_peak()
            self.by_metric["resident_bytes"] = self._probe.bytes_by_stack()
        finally:
            self._probe.stop_tracing()


class _GpuPeaks:
    """The stacks at a GPU's peaks, read from the history of each step that sets a record."""

    def __init__(self, probe: TensorProbe) -> None:
        self._probe = probe
        self._meter = Meter(probe, reset_peak=False)
        self._records: dict[str, float] = {}
        self.by_metric: dict[str, dict[Stack, int]] = {}

    def after_step(self, step: int) -> None:
        self._note("setup_peak_bytes" if step <= 0 else "peak_bytes", _WORTH_A_SNAPSHOT)
        if step == 0:  # the history may be kept for another reader, and the set-up is over
            self._probe.bytes_at_peak()

    def _note(self, metric: str, margin: float) -> None:
        peak = max(0, self._meter.read().peak - self._meter.start.live)  # older tensors would hide a rise
        if peak > margin * self._records.get(metric, -1):
            self._records[metric], self.by_metric[metric] = peak, self._probe.bytes_at_peak()

    def close(self) -> None:
        self._note("peak_bytes", 1)
        self.by_metric["resident_bytes"] = self._probe.bytes_by_stack()


class PeakTracer:
    """Notes which lines hold the most at each peak, for findings about a limit or a regression."""

    def __init__(self, device: str, *, is_auto: bool) -> None:
        """Under `auto` it follows the CPU and every GPU, since only the end tells which one is judged."""
        native_heap_reader()  # its trial allocation would be the peak of a small block
        self._follows_gpus = is_auto or device.startswith("cuda")
        self._peaks: dict[str, _HostPeaks | _GpuPeaks] = {}
        self._is_open = True
        if is_auto or not self._follows_gpus:
            host = "cpu" if device.startswith("cuda") else device
            self._peaks[host] = _HostPeaks(registry.probe_for(host))
        if self._follows_gpus:
            history.acquire()
        self._find_gpus()

    def _find_gpus(self) -> None:
        for probe in registry.started_probes() if self._follows_gpus else ():
            if probe.is_gpu and probe.device not in self._peaks and probe.is_in_use():
                self._peaks[probe.device] = _GpuPeaks(probe)

    def after_step(self, step: int) -> None:
        if self._is_open:
            self._find_gpus()
            for peaks in self._peaks.values():
                peaks.after_step(step)
            if self._follows_gpus:  # a history that grew would hide native leaks
                history.forget()

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            try:
                self._find_gpus()
                for peaks in self._peaks.values():
                    peaks.close()
            finally:
                if self._follows_gpus:
                    history.release()

    def sites(self, metric: str, device: str | None) -> list[Site]:
        found = self._peaks[device].by_metric if device in self._peaks else {}
        stacks = found.get(metric, {})
        if metric == "step_peak_bytes":
            peak = found.get("peak_bytes", {})
            stacks = Counter(peak) - Counter(found.get("resident_bytes", {})) or peak
        places = Places()
        return places.sites(places.group(stacks))
