"""Reads the probes between steps, and writes their series to a capture."""

import math
import sys
import time
from array import array
from collections.abc import Callable, Sequence

from memleak.agent.probes import autograd_queue, registry
from memleak.agent.probes.base import TensorProbe
from memleak.agent.probes.collector import Collector
from memleak.agent.probes.holes import FilledHoles
from memleak.agent.probes.host import HostProbe
from memleak.agent.probes.not_plain import NotPlainCounter, count_not_plain
from memleak.agent.probes.operators import FreshBytes, can_observe
from memleak.agent.probes.schedule import Schedule
from memleak.agent.probes.tensor_usage import SLOW_CAPACITY, TensorUsage
from memleak.capture import kinds
from memleak.capture.column import Column
from memleak.capture.file import Capture

_SEARCHES_PER_RUN = 24  # for devices that have come into use
# Python 3.10 gives a function a cache on its 1,024th call, so any of our own work may take heap.
_HAS_LATE_CODE_CACHES = sys.version_info < (3, 11)


class Sampler:
    """Create it before set-up. Steps count from `1 - warmup`, so that the first measured one is 1."""

    def __init__(
        self, capture: Capture, device: str, read_saves: Callable[[], dict[str, int]] | None
    ) -> None:
        """`read_saves` returns the size of each checkpoint that the workload has saved."""
        self._capture, self._read_saves = capture, read_saves
        self.host = HostProbe()
        self.recorded: dict[str, float] = {}
        self.usage: dict[str, TensorUsage] = {}
        self.collector, self.holes = Collector(registry.cpu_probe().passing_on_errors), FilledHoles()
        self._fresh: FreshBytes | None = None
        self._carried: dict[str, Column] = {}  # by device
        self._own_heaps, self._last_heaps, self._heaps_before, self._heaps_after = (
            array("q", [0] * len(self.host.heaps)) for _ in range(4)
        )
        for probe in (registry.probe_for(device), *registry.probes_in_use()):
            self._follow(probe, is_late=capture.status.child is not None or capture.plan.is_attached)
        self.restart()

    def restart(self) -> None:
        """Count the steps from the start, and take all that was seen so far as set-up."""
        self.step = -self._capture.plan.settings.warmup
        self.schedule = Schedule()
        self._read_at: int | None = (
            None  # the step after which the heaps were last read, if nothing came since
        )
        self._next_search = self._steps_cut = self._last_heap_step = self._slow_series = 0
        self.are_heaps_disturbed = False
        self._not_plain = NotPlainCounter()
        self.recorded.clear()
        self.follow_origins([])
        self._capture.clear()
        for usage in self.usage.values():
            usage.restart()

    def _follow(self, probe: TensorProbe, *, is_late: bool) -> None:
        if probe.device not in self.usage:
            self.usage[probe.device] = TensorUsage(probe, self._capture, is_late=is_late)
            self.collector.probes.append(probe)
            self._capture.publish()

    def record(self, name: str, value: float) -> None:
        if self.step >= 0:  # called during a step, so before that step is counted
            best = self.recorded.get(name, -math.inf)
            self.recorded[name] = value if math.isnan(value) or value > best else best

    def _find_devices(self) -> None:
        for probe in registry.started_probes():
            if probe.device not in self.usage and probe.is_in_use():
                self._follow(probe, is_late=True)

    def sample_tensors(self) -> None:
        if self.step <= 0 or self.step >= self._next_search:  # a device that is found late still has its peak
            self._find_devices()
            self._next_search = self.step + 1 + self.step // _SEARCHES_PER_RUN
        for usage in self.usage.values():
            usage.sample(self.step)
        if self._fresh:
            self._fresh.end_step()
        for device, column in self._carried.items():
            column.add(self.step, self.usage[device].live - (self._fresh.on(device) if self._fresh else 0))

    def fresh_blocks(self) -> set[int]:
        """Return the addresses of those that were seen to be newly computed."""
        return self._fresh.addresses() if self._fresh else set()

    def has_moved_since(self, step: int) -> bool:
        return max(self.schedule.moved_at, *(usage.moved_at for usage in self.usage.values())) > step

    def repeatable(self) -> TensorUsage | None:
        """Return the one device's usage, if steps like the last can be taken up later and all at once."""
        usage, *others = self.usage.values()
        is_plain = self.step > 1 and not (others or self._carried)
        return usage if is_plain and usage.is_level and usage.probe.repeat_step else None

    def add_repeats(self, count: int) -> None:
        for usage in self.usage.values():
            usage.add_repeats(range(self.step + 1, self.step + 1 + count))
        self.step += count

    def follow_origins(self, devices: Sequence[str]) -> None:
        """Record on these devices, and on no others, the bytes that were not seen to be newly computed."""
        self._carried = {one: self._carried.get(one) or self.usage[one].start_carried() for one in devices}
        if devices and self._fresh is None and can_observe():
            self._fresh = FreshBytes()
        elif not devices and (fresh := self._fresh):
            self._fresh = None
            fresh.close()

    def sample_end(self) -> dict[str, int]:
        """Take up the peaks since the last step, and return the live bytes by device."""
        self._find_devices()
        return {device: usage.note_peak(self.step)[0] for device, usage in self.usage.items()}

    def collect(self) -> None:
        self.collector.collect()
        for usage in self.usage.values():
            usage.refresh(is_measuring=self._capture.status.stop is None)

    def sample_slowly(self, *, skip_native: bool) -> None:
        """Collect garbage, and read every counter that costs too much for each step."""
        known, start = self._slow_series, time.monotonic()
        if known:
            self._read_heaps(self._heaps_before)
            readings = self._sample_counters()
        else:  # the heaps come last, so that the new series are no part of their growth
            self.collector.freeze_survivors()
            if self.collector.is_outermost:  # or the other would see its heap grow
                self.holes.fill()
            start, readings = time.monotonic(), self._sample_counters()
            self._heap_columns()
            self._capture.publish()
            self._read_heaps(self._heaps_before)
        self._add_heaps(skip_native)
        readings |= {(name, "host"): self._last_heaps[index] for index, name in enumerate(self.host.heaps)}
        self.schedule.note(self.step, readings, time.monotonic() - start)
        self._read_at = self.step
        # The heaps are the dearest to read, and only a new series or the list of saves takes any of them.
        if 0 < known != self._slow_series or self._read_saves or _HAS_LATE_CODE_CACHES:
            self._capture.publish()
            self._note_own_heap()

    def _heap_columns(self) -> list[Column]:
        names = (kinds.NOT_PLAIN.name, *self.host.heaps)
        return [self._capture.column(name, "host", SLOW_CAPACITY) for name in names]

    def _sample_counters(self) -> dict[tuple[str, str], int]:
        readings = {(name, "host"): value for name, value in self.host.read().items()}
        for device, usage in self.usage.items():
            usage.sample_peak(self.step)
            readings[kinds.COLLECTED.name, device] = self.collector.collected[device]
            readings |= {(name, device): value for name, value in usage.other_counters().items()}
        if self._read_saves:
            readings |= {(kinds.CHECKPOINT.name, family): size for family, size in self._read_saves().items()}
        for (name, device), value in readings.items():
            self._capture.column(name, device, SLOW_CAPACITY).add(self.step, value)
        self._slow_series = len(readings)
        return readings

    def _add_heaps(self, skip_native: bool) -> None:
        """Add the heaps' samples. A diagnosis fills them itself, so its steps are cut out of their series."""
        if self.are_heaps_disturbed:
            self._steps_cut = self.step - self._last_heap_step
            self._not_plain.skip()
        self._last_heap_step = self.step - self._steps_cut
        counts, *columns = self._heap_columns()
        for index, (name, column) in enumerate(zip(self.host.heaps, columns, strict=True)):
            value = self._heaps_before[index] - self._own_heaps[index]
            if self.are_heaps_disturbed:
                self._own_heaps[index] += max(0, value - self._last_heaps[index])  # a fall is the workload's
                continue
            has_moved, self._last_heaps[index] = value != self._last_heaps[index], value
            # A heap that is flat pays nothing for this.
            if name == kinds.PYTHON.name and has_moved and (count := self._not_plain.read()) is not None:
                counts.add(self._last_heap_step, count)
            if not (skip_native and name == kinds.NATIVE.name):
                column.add(self._last_heap_step, value)
        self.are_heaps_disturbed = False

    def do_own_work(self, work: Callable[[], None]) -> None:
        """Call `work`, and keep the heap that it takes out of the workload's series."""
        if self._read_at != self.step:
            self._read_heaps(self._heaps_before)
        before = count_not_plain()
        work()
        if self._capture.status.stop is None:
            self._note_own_heap()
            self._not_plain.leave_out(count_not_plain() - before)

    def _note_own_heap(self) -> None:
        self._read_at = None
        self._read_heaps(self._heaps_after)
        for index, after in enumerate(self._heaps_after):
            self._own_heaps[index] += after - self._heaps_before[index]

    def _read_heaps(self, into: "array[int]") -> None:
        """Read them into an array, since one stray object for each reading would add up."""
        if len(self.usage) > 1:
            autograd_queue.drain()
        self.collect()
        for index, read in enumerate(self.host.heaps.values()):
            into[index] = read()

    def busiest_device(self) -> str:
        """Return the GPU that the workload used most, or the CPU if it used none."""
        used = [device for device, usage in self.usage.items() if usage.probe.is_gpu and usage.was_used]
        return max(used, key=lambda device: max(self.usage[device].gauges), default="cpu")
