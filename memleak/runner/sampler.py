"""Reads the probes between steps, and keeps the series and the metrics."""

import math
import random
import sys
from array import array
from collections.abc import Callable
from pathlib import Path

from memleak.artifacts.saves import SaveWatcher
from memleak.devices import registry
from memleak.devices.base import Meter, TensorProbe
from memleak.model.results import Series
from memleak.probes.collector import Collector
from memleak.probes.host import HostProbe
from memleak.runner.buffer import Buffer

_COUNTS = ("blocks", "fd", "thread", "process", "retries", "ooms")
# The interval is this share of the steps so far, so the cost of these samples grows as log(steps).
_SLOW_SAMPLES_PER_RUN = 24
_SLOW_CAPACITY = 1024
# Python 3.10 gives a function a cache on its 1,024th call, so any of our own work may take heap.
_HAS_LATE_CODE_CACHES = sys.version_info < (3, 11)


class Track:
    """One device's tensor counters, read on every step."""

    def __init__(self, probe: TensorProbe, *, may_disturb: bool, is_late: bool = False) -> None:
        """Unless it `may_disturb` them, the peak counters that the program can read are left alone."""
        self.probe = probe
        self._may_disturb, self._is_late = may_disturb, is_late
        # A device that is found late held nothing at the start, and its peak so far is the workload's.
        self._meter = Meter(probe, reset_peak=not is_late and (may_disturb or probe.keeps_own_peak))
        self._zero = 0 if is_late else self._meter.start.live
        self.sizes, self.counts = Buffer(), Buffer()
        self.live = 0
        self._setup_peak = self._step_peak = self._most_needed = 0
        self._peak: int | None = None

    @property
    def was_used(self) -> bool:
        """Whether the workload allocated on this device. What the process did before does not count."""
        return self._is_late or self._meter.saw_use()

    def blind_spot(self) -> str | None:
        return self._meter.blind_spot()

    def sample(self, step: int) -> None:
        if not self._meter.resets_peak:  # which is known only once CUDA has started
            self._meter.resets_peak = self._may_disturb or self.probe.keeps_own_peak
        live, peak, blocks = self._meter.read_counters()
        live, peak = live - self._zero, peak - self._zero
        if step <= 0:
            self._setup_peak = max(self._setup_peak, peak)
        else:
            self._peak = peak if self._peak is None else max(self._peak, peak)
            self._step_peak = max(self._step_peak, peak - self.live)
        self.live = live
        self.sizes.add(step, live)
        self.counts.add(step, blocks)

    def continue_from(self, earlier: "Track | None") -> None:
        self._zero = earlier._zero if earlier else 0
        self._is_late = earlier.was_used if earlier else True
        self._setup_peak = max(earlier._setup_peak, earlier._peak or 0) if earlier else 0

    def refresh(self) -> None:
        """Take up what a collection has freed, so that the next step's rise starts from the true level."""
        self.live = self._meter.read().live - self._zero

    def other_counters(self) -> dict[str, int]:
        counters = self.probe.other_counters()
        if "inactive_split" in counters:
            # Reserved bytes that not even this run's busiest moment needed, which plain cache does not raise.
            overhead = counters["allocated"] - self.live - self._zero  # rounding and workspaces
            self._most_needed = max(self._most_needed, self._meter.highest + overhead)
            counters["stranded"] = max(0, counters["reserved"] - self._most_needed)
        return counters

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        if self._peak is not None:
            metrics["peak_bytes"] = self._peak
            if self._meter.resets_peak:
                metrics["step_peak_bytes"] = self._step_peak
        return metrics | {"setup_peak_bytes": self._setup_peak, "resident_bytes": self.live}


class Sampler:
    """Create it before set-up. Steps count from `1 - warmup`, so that the first measured one is 1."""

    def __init__(self, device: str, warmup: int, folder: Path | None, *, reset_gpu_peaks: bool) -> None:
        self.step = -warmup
        self.recorded: dict[str, float] = {}
        self.host = HostProbe()
        self._reset_gpu_peaks = reset_gpu_peaks
        self._saves = SaveWatcher(folder) if folder else None
        self._buffers: dict[tuple[str, str], Buffer] = {}
        self._own_heaps, self._last_heaps, self._heaps_before, self._heaps_after = (
            array("q", [0] * len(self.host.heaps)) for _ in range(4)
        )
        self.are_heaps_disturbed = False
        self._steps_cut = self._last_heap_step = 0
        self._jitter = random.Random(0)
        self._next_slow = 0
        self.tracks: dict[str, Track] = {}
        for probe in (registry.probe_for(device), *registry.probes_in_use()):
            self._follow(probe, is_late=False)
        self.collector = Collector([track.probe for track in self.tracks.values()])

    def close(self) -> None:
        self.collector.close()

    def continue_from(self, earlier: "Sampler") -> None:
        """Count from where an earlier sampler began, and take all that it saw as set-up."""
        for device, track in self.tracks.items():
            track.continue_from(earlier.tracks.get(device))

    def _follow(self, probe: TensorProbe, *, is_late: bool) -> None:
        if probe.device not in self.tracks:
            self.tracks[probe.device] = Track(probe, may_disturb=self._reset_gpu_peaks, is_late=is_late)

    def record(self, name: str, value: float) -> None:
        if self.step >= 0:  # called during a step, so before that step is counted
            best = self.recorded.get(name, -math.inf)
            self.recorded[name] = value if math.isnan(value) or value > best else best

    def sample_tensors(self) -> None:
        for probe in registry.gpu_probes():
            if probe.device not in self.tracks and probe.is_in_use():
                self._follow(probe, is_late=True)
                self.collector.probes.append(probe)
        for track in self.tracks.values():
            track.sample(self.step)

    @property
    def is_slow_sample_due(self) -> bool:
        return self.step >= self._next_slow

    def collect(self) -> None:
        self.collector.collect()
        for track in self.tracks.values():
            track.refresh()

    def sample_slowly(self, *, skip_native: bool) -> None:
        """Collect garbage, and read every counter that costs too much for each step."""
        if not self._buffers:
            self.collector.freeze_survivors()
        known = len(self._buffers)
        # The heaps are the dearest to read, and only a new series or the list of saves takes any of them.
        self.keep_house(
            lambda: self._read_slow_counters(skip_native),
            took_heap=lambda: len(self._buffers) != known or self._saves is not None or _HAS_LATE_CODE_CACHES,
        )
        # A fixed interval could beat against the workload's own period and show a slow climb.
        interval = 1 + self.step / _SLOW_SAMPLES_PER_RUN
        self._next_slow = self.step + max(1, round(interval * self._jitter.uniform(0.5, 1.5)))

    def _read_slow_counters(self, skip_native: bool) -> None:
        readings = {(name, "host"): value for name, value in self.host.read().items()}
        for device, track in self.tracks.items():
            readings["collected", device] = self.collector.collected[device]
            readings |= {(name, device): value for name, value in track.other_counters().items()}
        if self._saves:
            readings |= {("checkpoint", family): size for family, size in self._saves.read().items()}
        for key, value in readings.items():
            self._buffer(key).add(self.step, value)
        self._add_heaps(skip_native)

    def _buffer(self, key: tuple[str, str]) -> Buffer:
        if key not in self._buffers:
            self._buffers[key] = Buffer(_SLOW_CAPACITY)
        return self._buffers[key]

    def _add_heaps(self, skip_native: bool) -> None:
        """An investigation fills the heaps itself, so the steps that it took are cut out of their series."""
        if self.are_heaps_disturbed:
            self._steps_cut = self.step - self._last_heap_step
        self._last_heap_step = self.step - self._steps_cut
        for index, name in enumerate(self.host.heaps):
            value = self._heaps_before[index] - self._own_heaps[index]
            if self.are_heaps_disturbed:
                self._own_heaps[index] += value - self._last_heaps[index]
                continue
            self._last_heaps[index] = value
            if not (skip_native and name == "native"):
                self._buffer((name, "host")).add(self._last_heap_step, value)
        self.are_heaps_disturbed = False

    def keep_house(self, work: Callable[[], None], took_heap: Callable[[], bool] = lambda: True) -> None:
        """Do the harness's own work, and keep the heap that it takes out of the workload's series.

        Both readings are taken in the same way and into arrays, since one stray object would add up.
        """
        self._note_heaps(self._heaps_before)
        work()
        if not took_heap():
            return
        self._note_heaps(self._heaps_after)
        for index, after in enumerate(self._heaps_after):
            self._own_heaps[index] += after - self._heaps_before[index]

    def _note_heaps(self, into: "array[int]") -> None:
        self.collect()
        for index, read in enumerate(self.host.heaps.values()):
            into[index] = read()

    def series(self, first: str) -> list[Series]:
        """Return every series, with the tensor bytes of device `first` in front."""
        buffers = {}
        for device in sorted(self.tracks, key=lambda device: device != first):
            buffers["tensor", device] = self.tracks[device].sizes
            buffers["blocks", device] = self.tracks[device].counts
        return [
            Series(name, device, "count" if name in _COUNTS else "bytes", *buffer.contents())
            for (name, device), buffer in (buffers | self._buffers).items()
        ]


def busiest_device(tracks: dict[str, Track]) -> str:
    """Return the GPU that the workload used most, or the CPU if it used none."""
    gpus = {device: track for device, track in tracks.items() if track.probe.name == "cuda"}
    used = [device for device, track in gpus.items() if track.was_used]
    return max(used, key=lambda device: max(gpus[device].metrics().values()), default="cpu")
