"""Records one workload from set-up to its end. `run`, `watch`, `check` and the markers all use this.

A session decides nothing. It samples, checks in when it was told to, and follows the instruction it gets.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

from memleak import workload as workload_hooks
from memleak.agent.clock import Clock
from memleak.agent.diagnosis.diagnoser import Diagnoser
from memleak.agent.diagnosis.peaks import PeakTracer
from memleak.agent.explaining import Explaining
from memleak.agent.facts import facts_of, room_of
from memleak.agent.failures import failure_of
from memleak.agent.observers import observers
from memleak.agent.out_of_memory import refusals
from memleak.agent.out_of_memory.recorder import Recorder
from memleak.agent.pause import Pause
from memleak.agent.probes import registry
from memleak.agent.probes.allocator_settings import expandable_setting
from memleak.agent.probes.headroom import Headroom
from memleak.agent.probes.sampler import Sampler
from memleak.agent.repeats import Repeats
from memleak.agent.retention import Retention
from memleak.agent.step_kinds import Priority, StepKind, has_optimizer
from memleak.analysis.review import CHECK_SECONDS, Instruction, Reviewer, has_time_to_diagnose
from memleak.analysis.verdict import judge
from memleak.capture.file import Capture
from memleak.capture.records import Plan, Role, Status, Stop
from memleak.checkpoints.saves import SaveWatcher, with_saved_checkpoints
from memleak.emulator.labels import omissions_so_far, with_emulation
from memleak.emulator.notes import Omissions
from memleak.model.results import PEAK_METRICS, RETAINED, UNDECIDED, Result

_NO_SNAPSHOT = "No snapshot was saved: only CUDA's native allocator makes them."
_FIRST_STEPS = 3  # the very first may come from other code, as a trial does
_SLOW_SECONDS = 0.2  # a census or a breakdown of an ordinary model takes well under this


class Session(contextlib.ExitStack):
    """Call `begin` after set-up, `step_done` after each step while it returns True, and then `finish`."""

    def __init__(self, capture: Capture, device: str) -> None:
        """`device` is resolved. A capture without a supervisor is reviewed here, in its own process."""
        super().__init__()
        self.capture, self.plan, self.status, self._device = capture, capture.plan, capture.status, device
        self._reviewer = None if capture.supervisor else Reviewer()
        self._omissions = Omissions() if capture.supervisor else omissions_so_far()
        folder, self._clock = self.plan.checkpoints, Clock()
        self.retention: Retention | None = None
        self._paused = Pause(capture)
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(registry.cpu_probe().listening())
            self.sampler = Sampler(capture, device, SaveWatcher(folder).read if folder else None)
            cleanup.callback(self.sampler.collector.close)
            cleanup.enter_context(self.sampler.holes)
            cleanup.callback(self.sampler.follow_origins, [])
            capture.pause(True)  # its first use on a machine builds a library
            self._explaining = Explaining(capture)
            capture.pause(False)
            cleanup.callback(self._explaining.close)
            self._peaks = self._trace_peaks()
            cleanup.callback(self._close_peaks)
            self._diagnoser = Diagnoser(self.sampler, self.status, self.plan, self._paused)
            cleanup.callback(self._diagnoser.close)
            self.shortages = Recorder(capture, self.sampler, self._explaining, lambda: self.workload)
            # `fit` fills the card on purpose, and the error of a check is its caller's.
            self._reports_shortage = bool(capture.supervisor) and not self.plan.has_reduced_card
            if self.plan.role is not Role.EVALUATION:
                if self._reports_shortage:
                    cleanup.enter_context(refusals.telling(self.shortages.on_refusal))
                workload_hooks.recorders.append(self.sampler.record)
                cleanup.callback(workload_hooks.recorders.remove, self.sampler.record)
            self.push(cleanup.pop_all())
        headroom = Headroom(self.sampler, folder, may_fill_gpus=self.plan.has_reduced_card)
        self._headroom = None if self.plan.role.runs_by_itself else headroom
        self._observers = observers if self.plan.has_reduced_card else []
        self._is_in_lockstep = self.plan.rank is not None and not self.plan.role.runs_by_itself
        self._instruction, self._next_check = Instruction(), 0
        self._slow_work: set[str] = set()
        self.is_closed = False
        self.callback(setattr, self, "is_closed", True)
        self._checked, self.repeats = math.inf, Repeats(capture)
        self._update_facts()
        capture.publish()
        capture.beat(self.sampler.step)

    @classmethod
    def unsupervised(cls, plan: Plan, device: str) -> "Session":
        return cls(Capture(plan, Status(Result(plan.name, UNDECIDED))), device)

    def _trace_peaks(self) -> PeakTracer | None:
        is_limited = (
            self.plan.settings.limits.keys() & {*PEAK_METRICS, RETAINED} and self.plan.role is not Role.HELPER
        )
        is_wanted = self.plan.explains_peaks or is_limited
        return PeakTracer(self._device, is_auto=self.plan.settings.device == "auto") if is_wanted else None

    def _close_peaks(self) -> None:
        if self._peaks:
            self._peaks.close()

    def begin(self, workload: object, *, may_end: bool = False) -> None:
        """A workload that `may_end` is diagnosed early, while its local names are alive."""
        self._diagnoser.workload, self.status.progress.may_end = (
            workload,
            may_end or self.plan.role.runs_by_itself,
        )
        # A test or a check is about one step, and shares its process with all the rest.
        self._diagnoser.seeks_idle = bool(self.capture.supervisor) and self.plan.role not in (
            Role.HELPER,
            Role.EVALUATION,
        )
        self.sampler.schedule.may_end = self.status.progress.may_end
        self.sampler.schedule.steps = self.plan.settings.steps or 0
        self._clock = Clock()
        self.capture.beat(self.sampler.step)
        self._check_in(is_full=True)  # first, since it imports and compiles what later ones need
        self._sample()

    def change_plan(self, **changes: Any) -> None:
        self.plan = dataclasses.replace(self.plan, **changes)
        self.capture.change_plan(self.plan)

    def count_as(self, kind: StepKind) -> None:
        """Name what a step is. If another thing was counted before, all of that becomes set-up."""
        self._catch_up()
        status, earlier, priority = self.status, self.status.facts.counted, kind.priority
        status.facts = dataclasses.replace(status.facts, counted=kind.label)
        status.progress.counts_calls = priority is Priority.FORWARD
        status.progress.counts_seconds = priority is Priority.SECOND
        status.progress.serves = priority is Priority.REQUEST or (
            priority is not Priority.OPTIMIZER and not has_optimizer()
        )
        if priority >= Priority.FORWARD and self.plan.role is Role.HELPER:
            self.change_plan(role=Role.TRAINER)
        if earlier or status.child:
            self._diagnoser.close()
            self._close_peaks()
            self._peaks = self._trace_peaks()
            self.sampler.restart()
            self._explaining.restart()
            status.progress.generation, status.progress.taken, status.stop = (
                status.progress.generation + 1,
                0,
                None,
            )
            status.diagnoses.examined_at, status.diagnoses.evidence, status.diagnoses.idle = {}, {}, None
            self.begin(None)
        self.capture.publish()

    def call_done(self) -> None:
        """Note a forward call beyond those that usually come between two optimizer steps."""
        self._diagnoser.piles.after_call()

    def step_done(self) -> bool:
        """Take the samples, and say whether to run another step."""
        if self.repeats.take():
            return True
        for observer in self._observers:
            observer.pause()
        self._catch_up()
        sampler, progress, diagnoser = self.sampler, self.status.progress, self._diagnoser
        progress.taken += 1
        if progress.taken <= _FIRST_STEPS:
            self.shortages.note_step()
        if self.status.stop is None:
            sampler.step += 1
            self._sample()
            for observer in self._observers:
                observer.after_step(self)
        self.capture.beat(sampler.step)
        is_due = progress.taken >= self._next_check
        if diagnoser.is_busy:
            sampler.are_heaps_disturbed = True
            with self._paused:
                diagnoser.advance(has_stepped=True)
            if is_due or not (diagnoser.is_busy or self._is_in_lockstep):
                self._check_in(is_full=not diagnoser.is_busy)
        elif is_due and self.status.stop is None and sampler.step >= self._instruction.next_review:
            sampler.do_own_work(lambda: self._check_in(is_full=True))
        elif is_due or time.monotonic() > self._checked:
            self._check_in(is_full=False)
        else:
            self._allow_repeats()
        for observer in self._observers:
            observer.resume(self)
        return self._instruction.wait is not None

    @property
    def workload(self) -> object:
        return self._diagnoser.workload

    def stop_after_next_step(self) -> None:
        """Have the next measured step be the last, unless an earlier one already is."""
        last, settings = max(1, self.sampler.step + 1), self.plan.settings
        if settings.steps is None or last < settings.steps:
            self.change_plan(settings=dataclasses.replace(settings, steps=last))
            self._next_check = min(self._next_check, self.status.progress.taken + last - self.sampler.step)

    def _allow_repeats(self) -> None:
        sampler, step = self.sampler, self.sampler.step
        if not (self._peaks or self._explaining.is_on or self.status.stop or self._observers) and (
            usage := sampler.repeatable()
        ):
            check = step + self._next_check - self.status.progress.taken
            check = min(check, self._instruction.early_review) if self._has_news() else check
            due = min(check, sampler.schedule.latest, self._diagnoser.next_work(step) or check)
            self.repeats.allow(usage, step, due, min(self._checked, sampler.schedule.affordable_at))

    def _has_news(self) -> bool:
        has_more_to_tell = self._peaks or self._explaining.is_on or self.sampler.recorded
        return bool(has_more_to_tell) or self.sampler.has_moved_since(self._instruction.reviewed_at)

    def _catch_up(self) -> None:
        if count := self.repeats.end():
            self.sampler.add_repeats(count)
            self.status.progress.taken += count

    def _sample(self) -> None:
        sampler, diagnoser, step = self.sampler, self._diagnoser, self.sampler.step
        sampler.sample_tensors()
        diagnoser.after_step(step)
        if self._peaks:
            self._peaks.after_step(step)
        if step == 0 and self._explaining.is_on:  # before the heaps are first read
            self._explaining.end_warm_up(self.judged_device())
        if self._instruction.early_review <= step < self._instruction.next_review and self._has_news():
            self._instruction, self._next_check = dataclasses.replace(self._instruction, next_review=step), 0
        is_last = step in (self._instruction.next_review, self.plan.settings.steps)
        if (is_last or sampler.schedule.is_due(step)) and not diagnoser.is_busy:  # which fills the heaps
            sampler.sample_slowly(skip_native=diagnoser.tracing_grows_heap)
            if diagnoser.is_census_due:
                self._if_affordable("census", lambda: sampler.do_own_work(diagnoser.take_census))
        self._explaining.after_step(step)

    def _if_affordable(self, name: str, work: Callable[[], None]) -> None:
        """Do work that grows with the number of tensors. Once slow, it counts against a script's budget."""
        if (
            self.plan.role.runs_by_itself
            and name in self._slow_work
            and not has_time_to_diagnose(self.status)
        ):
            return
        start = time.monotonic()
        work()
        if (seconds := time.monotonic() - start) > _SLOW_SECONDS:
            self._slow_work.add(name)
            self.status.diagnoses.seconds += seconds

    def _check_in(self, *, is_full: bool) -> None:
        """Ask for instructions, and follow them until one says to go on or to end."""
        status, diagnoser = self.status, self._diagnoser
        if self._headroom and status.progress.taken and not status.progress.has_ended:
            status.room.danger = self._headroom.danger()
            status.room.is_too_little = self._headroom.is_too_little
        status.progress.is_sampled, status.progress.cpu_seconds = is_full, self._clock.cpu_seconds()
        if is_full and status.stop is None:
            self._update_facts()
            if self.plan.role.runs_by_itself and status.progress.taken:  # it may be killed
                self._if_affordable("breakdown", self._explain)
        while True:
            status.progress.seconds, status.diagnoses.is_busy = (
                self._clock.read(status.progress.taken),
                diagnoser.is_busy,
            )
            instruction = self._instruction = self._ask()
            status.progress.reviewed_at = instruction.reviewed_at
            is_stopping = instruction.stop is not None and status.stop is None
            with self._paused:
                if is_stopping and not diagnoser.is_busy:
                    if not is_full:  # or a sample has just done so
                        self.sampler.collect()
                    diagnoser.take_census()
                if is_stopping:
                    self._stop_measuring(instruction.stop)
                if not instruction.may_step:
                    diagnoser.advance(has_stepped=False)
                diagnoser.trace(instruction.trace)
                self.sampler.follow_origins(instruction.follow)
                diagnoser.examine(instruction.diagnose, can_step=instruction.may_step)
            if instruction.wait != 0 and not is_stopping:
                break
        self._next_check = status.progress.taken + (instruction.wait or 0)
        if self._headroom and not self._is_in_lockstep:
            self._checked = time.monotonic() + 2 * CHECK_SECONDS  # in case the steps get slower

    def _ask(self) -> Instruction:
        if self._reviewer:
            return self._reviewer.instruct(self.capture.recording())
        return Instruction.from_plain(self.capture.ask())

    def judged_device(self) -> str:
        device = self._device
        if self.plan.settings.device == "auto" and (device == "cpu" or registry.probe_for(device).is_gpu):
            return self.sampler.busiest_device()
        return device

    def _update_facts(self) -> None:
        status = self.status
        self._facts, status.doubts = facts_of(self.plan.name, self.sampler, self.judged_device())
        if self._facts.probe == "cuda":
            status.expandable_setting = expandable_setting()
        if self.sampler.has_moved_since(0) or status.failure:  # or nothing will ask how long it lasts
            status.room.free, status.room.step = room_of(self.sampler), self.sampler.step
        self._show_facts()

    def _add_note(self, note: str) -> None:
        self._facts = dataclasses.replace(self._facts, notes=[*self._facts.notes, note])

    def _explain(self, out_of_memory: BaseException | None = None) -> None:
        device, has_moment = self._facts.device or "cpu", self.shortages.has_this_moment
        self._explaining.update(device, out_of_memory, has_moment=has_moment)
        if out_of_memory and self._reports_shortage and not has_moment:
            self.shortages.after_error(out_of_memory, device)
        self._show_facts()

    def _show_facts(self) -> None:
        facts = dataclasses.replace(self._facts, counted=self.status.facts.counted)
        facts, describes_card = self._explaining.added_to(facts), not self.plan.has_reduced_card
        self.status.facts = with_emulation(facts, self._omissions, describes_card=describes_card)
        if self._peaks:
            self.status.diagnoses.peak_sites |= {
                name: self._peaks.sites(name, facts.device) for name in PEAK_METRICS
            }

    def _stop_measuring(self, stop: Stop | None, error: BaseException | None = None) -> None:
        self._diagnoser.stop_looking()
        self._update_facts()
        self._explain(error if self.status.failure and self.status.failure.is_out_of_memory else None)
        self.status.stop = stop
        for observer in self._observers:
            observer.after_stop(self)
        if self.retention and self._peaks:
            self.retention.note_stacks()
        self._close_peaks()
        self._explaining.finish(self._facts.device or "cpu")
        if self.plan.checkpoints:
            self._facts, doubts = with_saved_checkpoints(
                self._facts, self.plan.checkpoints, self.plan.settings
            )
            self.status.doubts += doubts
        self._show_facts()

    def finish(self, stop: Stop = Stop.ENDED, error: BaseException | None = None) -> None:
        """Complete the capture. `stop` and `error` say why the workload ended, if it was not told to."""
        self._catch_up()
        status = self.status
        status.progress.has_ended, status.failure = (
            True,
            failure_of(error) if error and stop is Stop.FAILED else None,
        )
        if error is not None:
            self._diagnoser.workload = error
        if status.stop is None:
            with self._paused:
                last_bytes = (
                    self.sampler.sample_end()
                )  # what follows the last step counts towards the peaks too
                if stop is Stop.ENDED:
                    status.remains.last_bytes = last_bytes
                    self._explaining.after_step(self.sampler.step)
                self._stop_measuring(stop, error)
            self._check_in(is_full=False)
        with self._paused:
            self._diagnoser.advance(has_stepped=False)
            if self.plan.snapshot and self.result().findings:
                is_saved = registry.probe_for(self._facts.device or "cpu").save_snapshot(self.plan.snapshot)
                self._add_note(
                    f"The allocator snapshot is in {self.plan.snapshot}." if is_saved else _NO_SNAPSHOT
                )
            self._show_facts()

    def interrupt_diagnosis(self) -> None:
        """End any tracing that slows the workload, since no step will come for a while."""
        self._catch_up()
        if self._diagnoser.is_busy:
            self._next_check = 0  # reviews wait for word of its end
        self._diagnoser.advance(has_stepped=False)

    def measure_retained(self, drop: Callable[[], None]) -> None:
        """Call after `finish`, with what closes and drops the workload."""
        assert self.retention is not None
        status = self.status
        self.capture.publish()  # the verdict stands if dropping it crashes
        with self._paused:
            self._diagnoser.close()
            self.sampler.collector.close()
            try:
                drop()
            except Exception as error:
                self._add_note(
                    f"{RETAINED} was not measured: closing the workload {failure_of(error).description}."
                )
            else:
                size, sites, (status.remains.holders, status.remains.caches) = self.retention.measure(
                    self.plan.settings.limits.get(RETAINED)
                )
                self._facts = dataclasses.replace(self._facts, metrics=self._facts.metrics | {RETAINED: size})
                status.diagnoses.peak_sites[RETAINED] = sites
            self._show_facts()

    def result(self) -> Result:
        """Judge this process's own capture."""
        return judge(self.capture.recording())
