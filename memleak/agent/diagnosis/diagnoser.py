"""Runs the diagnoses that the reviewer asks for, one at a time and along with the workload's steps."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from memleak.agent.diagnosis.host_growth import investigate_host
from memleak.agent.diagnosis.idle import STEPS as IDLE_STEPS
from memleak.agent.diagnosis.idle import IdleFinder
from memleak.agent.diagnosis.investigation import PHASE_SECONDS, Investigation
from memleak.agent.diagnosis.piles import PileFinder
from memleak.agent.diagnosis.resident_growth import investigate_resident
from memleak.agent.diagnosis.seldom_growth import SeldomGrowth
from memleak.agent.diagnosis.tensor_growth import SiteTracker, investigate_cycle, investigate_growth
from memleak.agent.diagnosis.walk import MAX_SECONDS, Walk, drop_copies_of_locals
from memleak.agent.pause import Pause
from memleak.agent.probes.sampler import Sampler
from memleak.agent.probes.tensor_usage import TensorUsage
from memleak.analysis.growth import Suspect
from memleak.analysis.review import seconds_allowed
from memleak.capture.kinds import NATIVE, Method
from memleak.capture.records import Evidence, Lines, Plan, Status
from memleak.model.places import Places
from memleak.model.site import share_a_line
from memleak.system.garbage import collector_paused
from memleak.system.stacks import raise_if_from_signal_handler
from memleak.system.threads import others_held


class Diagnoser:
    """Traces devices, examines suspects, and puts what it finds into the status."""

    def __init__(self, sampler: Sampler, status: Status, plan: Plan, paused: Pause) -> None:
        """Work that no instruction has asked for is done while `paused`."""
        self.workload: object = None
        self._sampler, self._status, self._plan, self._ignore = sampler, status, plan, plan.settings.ignore
        self._trackers: dict[str, SiteTracker] = {}
        self._seldom = SeldomGrowth()
        self._queue: deque[Suspect] = deque()
        self._current: tuple[Suspect, Investigation] | None = None
        self._spent = 0.0  # seconds, on that
        self._paused, self._idle = paused, IdleFinder()
        self.seeks_idle = False
        self.piles = PileFinder(sampler, status, plan, paused)

    def next_work(self, step: int) -> int | None:
        """Return the next step at which it has anything to do, if the steps until then are like this one."""
        if self._current or self._seldom.waiting or not self.piles.is_at_rest:
            return step + 1
        return next((one for one in IDLE_STEPS if one > step and self.seeks_idle), None)

    def after_step(self, step: int) -> None:
        """Go on with what needs no instruction."""
        self.piles.after_step(self.workload)
        if self._seldom.waiting:
            self._seldom.advance(has_stepped=True)
        if step in IDLE_STEPS and self.seeks_idle:
            usage = max(self._sampler.usage.values(), key=lambda one: one.live)
            if self._idle.has_work_at(step, usage):
                self._sampler.do_own_work(lambda: self._seek_idle(step, usage))

    def _seek_idle(self, step: int, usage: TensorUsage) -> None:
        with self._paused:
            self._status.diagnoses.idle = self._idle.at(step, usage, self.workload)
            drop_copies_of_locals(self.workload)

    @property
    def is_busy(self) -> bool:
        return self._current is not None

    @property
    def tracing_grows_heap(self) -> bool:
        return any(tracker.probe.tracing_grows_heap for tracker in self._trackers.values())

    @property
    def _window(self) -> float:
        """The seconds for which steps may be slowed by tracing. A script's time is not memleak's to spend."""
        return (
            min(PHASE_SECONDS, max(0.25, self._status.progress.seconds / 50))
            if self._plan.role.runs_by_itself
            else PHASE_SECONDS
        )

    def close(self) -> None:
        if self._current:
            self._current[1].close()
        self._current = self.workload = None
        self._queue.clear()
        self.stop_looking()
        self.trace([])

    def stop_looking(self) -> None:
        """End all that waits for further steps without an instruction."""
        self._seldom.advance(has_stepped=False)
        self._idle.close()
        self.piles.close()

    def trace(self, devices: Sequence[str]) -> None:
        """Trace allocations on these devices, and on no others."""
        for device in self._trackers.keys() - devices:
            self._trackers.pop(device).close()
        for device in devices - self._trackers.keys():
            probe = self._sampler.usage[device].probe
            self._trackers[device] = SiteTracker(probe, Places(self._ignore), self._sampler.step)

    @property
    def is_census_due(self) -> bool:
        return any(tracker.is_due(self._sampler.step) for tracker in self._trackers.values())

    def take_census(self) -> None:
        for tracker in self._trackers.values():
            tracker.count(self._sampler.step, has_ended=self._status.progress.has_ended)

    def examine(self, suspects: Sequence[Suspect], *, can_step: bool) -> None:
        self._queue.extend(suspects)
        self._start_next(can_step)

    def advance(self, *, has_stepped: bool) -> None:
        """Tell the investigation that the workload took a step, or that it will take no more."""
        self._resume(has_stepped)
        while self._current and not has_stepped:
            self._resume(False)
        self._start_next(has_stepped)

    def _start_next(self, can_step: bool) -> None:
        while self._queue and not self._current:
            suspect = self._queue.popleft()
            self._seldom.advance(has_stepped=False)  # Python has one tracer
            self._status.diagnoses.examined_at[suspect.key] = self._sampler.step
            investigation = self._investigation(suspect, can_step)
            if investigation is None:
                self._status.diagnoses.evidence.setdefault(suspect.key, Evidence())
                continue
            self._current, self._spent = (suspect, investigation), 0.0
            self._resume(None)
            while self._current and not can_step:
                self._resume(False)

    def _investigation(self, suspect: Suspect, can_step: bool) -> Investigation | None:
        sampler, method, gap, places = (
            self._sampler,
            suspect.kind.method,
            suspect.trend.gap,
            Places(self._ignore),
        )
        if method is Method.BLOCKS:
            tracker, fresh = (
                self._trackers[suspect.device],
                None if suspect.blocks_per_step else sampler.fresh_blocks,
            )
            return investigate_growth(tracker, sampler.step, gap, self.workload, sampler.collect, fresh)
        if suspect.is_seldom:
            return self._seldom.investigate(
                suspect, sampler.step, self.workload, places, self._reader_of(suspect)
            )
        if method is Method.NONE or not can_step:
            return None
        if method is Method.GARBAGE:
            return investigate_cycle(sampler.usage[suspect.device].probe, places, gap, sampler.collect)
        read = self._reader_of(suspect)
        counted = investigate_host(
            suspect, read, places, self.workload, sampler.collect, self._window, sampler.step
        )
        return (
            investigate_resident(suspect, read, places, self.workload, counted)
            if method is Method.PAGES
            else counted
        )

    def _reader_of(self, suspect: Suspect) -> Callable[[], int]:
        if usage := self._sampler.usage.get(suspect.device):
            return lambda: usage.probe.other_counters()[suspect.name]
        readers = self._sampler.host.readers | self._sampler.host.heaps
        return (
            readers.get(NATIVE.name, readers[suspect.name]) if suspect.kind.is_heap else readers[suspect.name]
        )

    def _resume(self, has_stepped: bool | None) -> None:
        if self._current is None:
            return
        suspect, investigation = self._current
        start, left = time.monotonic(), max(3, seconds_allowed(self._plan) - self._status.progress.seconds)
        # In a script, the searches of one diagnosis share the time of one.
        Walk.latest = start + (max(1, MAX_SECONDS - self._spent) if self._plan.role.runs_by_itself else left)
        try:
            with collector_paused(), others_held():
                investigation.send(has_stepped)  # type: ignore[arg-type]
            return
        except StopIteration as end:
            evidence = end.value or Evidence(failure="an exception from a signal handler")
        except Exception as error:  # the verdict stands without its explanation
            raise_if_from_signal_handler(error)
            evidence = Evidence(failure=f"{type(error).__name__}: {error}")
        finally:
            Walk.latest, self._spent = math.inf, self._spent + time.monotonic() - start
        drop_copies_of_locals(self.workload)
        self._current, evidence.holders.named_at = (
            None,
            self._status.progress.taken - self._plan.settings.warmup,
        )
        known = self._status.diagnoses.evidence
        known[suspect.key] = _merged(known.get(suspect.key), evidence)


def _merged(earlier: Evidence | None, later: Evidence) -> Evidence:
    """A workload that has ended has let go of its names, and perhaps of the growth itself."""
    if earlier is None or _are_of_other_lines(earlier.lines, later.lines):
        return later
    if earlier.lines.sites and not (later.lines.sites or later.lines.ignored_sites):
        return earlier
    has_found_nothing = not later.holders.retainers and later.holders.is_plain is None
    knew_more = earlier.holders.is_named or (earlier.holders.retainers and not later.holders.retainers)
    if not later.holders.is_named and (knew_more or has_found_nothing):
        has_outlived_calls = bool(later.holders.retainers)
        later.holders = (
            replace(earlier.holders, local_depth=0, is_library_local=False)
            if has_outlived_calls
            else earlier.holders
        )
    later.has_compared |= earlier.has_compared
    later.kept_at = later.kept_at or earlier.kept_at
    return later


def _are_of_other_lines(earlier: Lines, later: Lines) -> bool:
    return bool(earlier.sites and later.sites) and not share_a_line(earlier.sites, later.sites)
