"""One device's tensor series and peak metrics."""

from memleak.agent.probes.base import Meter, TensorProbe
from memleak.capture import kinds
from memleak.capture.column import Column
from memleak.capture.file import UNSET, Capture

_CAPACITY, SLOW_CAPACITY = 4096, 1024
_SET_UP_SAMPLES = 2  # one comes before the first step, which in a script takes in all of set-up
_PEAK, _STEP_PEAK, _SETUP_PEAK, _RESIDENT = range(4)  # in the order of PEAK_METRICS


class TensorUsage:
    """Reads a probe on every step, and writes to the capture."""

    def __init__(self, probe: TensorProbe, capture: Capture, *, is_late: bool) -> None:
        """A device that `is_late` held nothing when measuring began, so its peak so far is the workload's."""
        self.probe, self._is_late = probe, is_late
        self._may_reset_peak = not capture.plan.role.runs_by_itself  # a script may read that counter itself
        self.meter = Meter(probe, reset_peak=not is_late and (self._may_reset_peak or probe.keeps_own_peak))
        self._zero = 0 if is_late else self.meter.start.live
        self._capture, self._ages, self._turnover_gain = capture, (0, 0, 0), 0
        self.is_level = False  # the last step left as many bytes as it found
        self._first_stamp: int | None = None  # of the measured steps
        self._sizes, self._counts, self._generations, self._turnover = map(
            self._column, (kinds.TENSOR, kinds.BLOCKS, kinds.GENERATIONS, kinds.TURNOVER)
        )
        self._peaks = capture.column(kinds.PEAK.name, probe.device, SLOW_CAPACITY)
        self.gauges = capture.gauges(probe.device)
        self.live = self.blocks = self.last_peak = self._most_needed = 0
        self.restart()

    def _column(self, kind: kinds.SeriesKind) -> Column:
        return self._capture.column(kind.name, self.probe.device, _CAPACITY)

    def restart(self) -> None:
        """Take all that was seen so far as set-up."""
        self.gauges[_SETUP_PEAK] = max(self.gauges[_SETUP_PEAK], self.gauges[_PEAK])
        self.gauges[_PEAK] = self.gauges[_STEP_PEAK] = UNSET
        self.moved_at = 0  # the last step that changed the live bytes
        self._samples = self._highest_rise = 0

    @property
    def usual_rise(self) -> int:
        """The most that a step has needed above the end of the one before, or 0 while there are too few."""
        return self._highest_rise if self._samples > _SET_UP_SAMPLES else 0

    def rise_so_far(self) -> int:
        """Return what this step holds now, above the end of the one before."""
        return self.level()[1] - self.live

    @property
    def peak(self) -> int:
        """Of the measured steps."""
        return self.gauges[_PEAK]

    @property
    def was_used(self) -> bool:
        """Whether the workload allocated on this device. What the process did before does not count."""
        return self._is_late or self.meter.saw_use()

    @property
    def headroom_needed(self) -> int:
        """How far the peak lies above what is alive now."""
        return max(0, self.gauges[_PEAK] - (Meter(self.probe, reset_peak=False).start.live - self._zero))

    def level(self) -> tuple[int, int]:
        """Return the live blocks and bytes in the middle of a step, and leave its peak as it is."""
        live, _, blocks = self.probe._take_reading(False)
        return blocks, live - self._zero

    def note_peak(self, step: int) -> tuple[int, int]:
        """Take up the peak since the last reading, and return the live bytes and blocks."""
        meter, gauges = self.meter, self.gauges
        if not meter.resets_peak:  # which is known only once CUDA has started
            meter.resets_peak = self._may_reset_peak or self.probe.keeps_own_peak
        live, peak, blocks = meter.read_counters()
        live = live - self._zero
        peak = self.last_peak = peak - self._zero
        highest = _PEAK if step > 0 else _SETUP_PEAK
        if peak > gauges[highest]:
            gauges[highest] = peak
        if step > 0 and meter.resets_peak and peak - self.live >= gauges[_STEP_PEAK]:
            gauges[_STEP_PEAK] = max(0, peak - self.live)
        return live, blocks

    def sample(self, step: int) -> None:
        before = self.live
        live, self.blocks = self.note_peak(step)
        self.live = self.gauges[_RESIDENT] = live
        self.is_level, self._samples = live == before, self._samples + 1
        if self.last_peak - before > self._highest_rise and self._samples > _SET_UP_SAMPLES:
            self._highest_rise = self.last_peak - before
        if not self.is_level:
            self.moved_at = step
        self._sizes.add(step, live)
        self._counts.add(step, self.blocks)
        if ages := self.probe.end_step():
            self._turnover_gain, self._ages = ages[1] - self._ages[1], ages
            self._generations.add(step, ages[0])
            self._turnover.add(step, ages[1])
            if step <= 0 or self._first_stamp is None:
                self._first_stamp = ages[2]

    @property
    def stamp(self) -> int:
        return self._ages[2]

    def add_repeats(self, steps: range) -> None:
        """Take up steps that the probe has ended as repeats of the last one."""
        generations, turnover, stamp = self._ages
        self._sizes.extend(steps, self.live)
        self._counts.extend(steps, self.blocks)
        self._generations.extend(steps, generations)
        self._turnover.extend(steps, turnover + self._turnover_gain, self._turnover_gain)
        self._ages = generations, turnover + len(steps) * self._turnover_gain, stamp + len(steps)

    def start_carried(self) -> Column:
        """Return an empty column, since what was fresh is not known across a pause."""
        (column := self._column(kinds.CARRIED)).clear()
        return column

    def refresh(self, *, is_measuring: bool) -> None:
        """Take up what a collection has freed, so that the next step's rise starts from the true level."""
        self.live = self.meter.read().live - self._zero
        if is_measuring:
            self.gauges[_RESIDENT] = self.live

    def other_counters(self) -> dict[str, int]:
        counters = self.probe.other_counters()
        if "inactive_split" in counters:
            # Reserved bytes that not even this run's busiest moment needed, which plain cache does not raise.
            overhead = counters["allocated"] - self.live - self._zero  # rounding and workspaces
            self._most_needed = max(self._most_needed, self.meter.highest + overhead)
            usable = counters["reserved"] - counters.pop("private_idle", 0)
            counters["stranded"] = max(0, usable - self._most_needed)
        if self._first_stamp is not None:
            counters[kinds.OLDEST.name] = self.probe.oldest_since(self._first_stamp)
        return counters

    def sample_peak(self, step: int) -> None:
        if self.peak != UNSET:
            self._peaks.add(step, self.peak)
