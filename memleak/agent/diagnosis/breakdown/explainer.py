"""Follows a workload's steps, and explains the highest."""

from dataclasses import replace

from memleak.agent.diagnosis.breakdown.advice import Step, advice_for
from memleak.agent.diagnosis.breakdown.blocks import Label, Sorter
from memleak.agent.diagnosis.breakdown.journal import Journal, Slot, Window
from memleak.agent.diagnosis.breakdown.levels import SortedStep, levels_of
from memleak.agent.diagnosis.breakdown.owners import Owners
from memleak.agent.diagnosis.breakdown.replay import timeline_of
from memleak.agent.diagnosis.breakdown.views import (
    Older,
    breakdown_of,
    line_of,
    reserved_at,
    sizes_at,
)
from memleak.agent.probes import cuda, registry
from memleak.agent.probes.collector import Collector, all_objects, unfrozen_objects
from memleak.model.breakdown import Breakdown, Level, Moment
from memleak.system.garbage import collector_paused

_SLOTS: dict[Moment, Slot] = {"setup": Slot.SETUP, "peak": Slot.MEASURED, "out-of-memory": Slot.CURRENT}
# A census takes milliseconds, and under a leak every step sets a record.
_WORTH_A_CENSUS = 1.01
_MANY_OBJECTS = 3_000_000  # going through these takes about a second


class Unexplained(Exception):
    """Says why a device has no breakdown."""


def _require_events(device: str) -> None:
    if device.startswith("cuda") and not cuda.has_events():
        raise Unexplained(f"the events of the allocator of {device} cannot be followed")


class Explainer:
    """Create it before set-up, and close it in the end. Raises `BuildError` where it cannot work."""

    def __init__(self) -> None:
        self._owners = Owners()
        self._owners.find(all_objects())
        self._censuses = self._objects = 0
        self._labels: dict[Label, int] = {("", ""): 0}
        self._records = dict.fromkeys(Slot, -1)
        self._older: dict[str, Older] = {}
        for probe in registry.probes_in_use():
            if probe.is_gpu:
                metrics, counters = probe.other_metrics(), probe.other_counters()
                tensors = sum(block.size for block in probe.blocks())
                self._older[probe.device] = Older(
                    tensors, counters.get("workspace", 0), metrics.get("reserved_bytes", 0)
                )
        self._journal = Journal()

    def close(self) -> None:
        self._journal.close()

    def take_census(self) -> None:
        """Label the blocks of parameters, gradients and optimizer state, and name the modules."""
        with collector_paused():  # a collection could free tensors sooner than the workload would have
            self._censuses += 1
            # Once that has cost much, the whole heap is gone through only when the censuses have doubled.
            if self._objects * self._censuses < _MANY_OBJECTS or self._censuses.bit_count() == 1:
                self._objects = len(objects := Collector.recent_objects())
            else:
                objects = unfrozen_objects()
            self._owners.find(objects)
            for device, address, category, module in self._owners.census(self._journal.called_modules()):
                label = self._labels.setdefault((category, module), len(self._labels))
                self._journal.label(device, address, label)

    def after_step(self, step: int) -> None:
        """Steps up to 0 are set-up and warm-up."""
        slot, peak = Slot.MEASURED if step > 0 else Slot.SETUP, self._journal.step_peak()
        if peak > _WORTH_A_CENSUS * self._records[slot]:
            self._records[slot] = max(0, peak)
            self.take_census()
        self._journal.end_step(slot, Slot.MEASURED if step >= 0 else Slot.SETUP)

    def restart(self) -> None:
        """Take all steps so far as set-up."""
        self._records[Slot.MEASURED] = -1
        self._journal.restart()

    def explain(
        self, device: str, moment: Moment, *, is_under_way: bool = False, phase: str | None = None
    ) -> Breakdown:
        """Return the breakdown of the highest step of that kind, or of the one that `is_under_way`."""
        _require_events(device)
        slot = Slot.CURRENT if is_under_way else _SLOTS[moment]
        if slot is Slot.CURRENT:
            self.take_census()
        with collector_paused():
            window = self._journal.window(device, slot) or Window(0, 0, 0, 0, 0, [])
            return self._explain(window, device, moment, phase)

    def levels(self, device: str) -> tuple[list[Level], bool]:
        """As `levels_of`."""

        def step_of(device: str, slot: Slot) -> SortedStep | None:
            window = windows[device, slot]
            return window and SortedStep(sorter.blocks(window), window.start)

        _require_events(device)
        with collector_paused():
            # Other threads may add contexts meanwhile, so the windows are read first.
            wanted = {(device, slot) for slot in Slot if slot is not Slot.CURRENT} | {("cpu", Slot.MEASURED)}
            windows, sorter = {key: self._journal.window(*key) for key in wanted}, self._sorter()
            return levels_of(device, step_of)

    def _sorter(self) -> Sorter:
        return Sorter(self._journal.contexts(), self._owners.names, list(self._labels))

    def _explain(self, window: Window, device: str, moment: Moment, known_phase: str | None) -> Breakdown:
        has_failed = moment == "out-of-memory"
        time = window.refused_at if has_failed and window.refused else window.peak_at
        sorter = self._sorter()
        blocks = sorter.blocks(window, has_failed=has_failed)
        phase = "other"
        for block in blocks:
            if window.start < block.born <= time and block.size > 0:
                phase = block.maker.phase
        phase, advice = known_phase or phase, []
        for one, block in advice_for(
            Step(blocks, window.start, sorter.contexts, phase if has_failed else None)
        ):
            site = line_of(block.maker.frame, block.size)
            advice.append(replace(one, file=site.file, line=site.line) if site.line else one)
        is_gpu = device.startswith("cuda")
        return replace(
            breakdown_of(sizes_at(blocks, time), phase, moment),
            reserved=reserved_at(window, time, self._older.get(device, Older())) if is_gpu else {},
            refused_bytes=(window.refused or None) if has_failed else None,
            advice=sorted(advice, key=lambda one: -one.saves_bytes),
            timeline=timeline_of(blocks, window.start, time),
        )
