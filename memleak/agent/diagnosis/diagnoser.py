"""Runs the diagnoses that the reviewer asks for, one at a time and along with the workload's steps."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from memleak.agent.diagnosis.host_growth import investigate_host
from memleak.agent.diagnosis.investigation import PHASE_SECONDS, Investigation
from memleak.agent.diagnosis.seldom_growth import SeldomGrowth
from memleak.agent.diagnosis.tensor_growth import SiteTracker, investigate_cycle, investigate_growth
from memleak.agent.diagnosis.walk import MAX_SECONDS, Walk, drop_copies_of_locals
from memleak.agent.probes.sampler import Sampler
from memleak.analysis.growth import Suspect
from memleak.analysis.review import seconds_allowed
from memleak.capture.records import Evidence, Plan, Status
from memleak.model.places import Places
from memleak.system.garbage import collector_paused
from memleak.system.stacks import raise_if_from_signal_handler

_HOST_SERIES = ("python", "native", "copied", "shared", "fd", "thread", "process")
_DEVICE_SERIES = ("private_pool", "managed")  # no tensor accounts for these
_ABOUT_HOLDERS = (
    *("retainers", "is_named", "named_at", "hint", "bound", "is_cache"),
    *("graph_nodes", "is_plain", "local_depth", "is_library_local"),
)


class Diagnoser:
    """Traces devices, examines suspects, and puts what it finds into the status."""

    def __init__(self, sampler: Sampler, status: Status, plan: Plan) -> None:
        self.workload: object = None
        self._sampler, self._status, self._plan, self._ignore = sampler, status, plan, plan.settings.ignore
        self._trackers: dict[str, SiteTracker] = {}
        self._seldom = SeldomGrowth()
        self._queue: deque[Suspect] = deque()
        self._current: tuple[Suspect, Investigation] | None = None
        self._spent = 0.0  # seconds, on that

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
            min(PHASE_SECONDS, max(0.25, self._status.seconds / 50))
            if self._plan.is_script
            else PHASE_SECONDS
        )

    def close(self) -> None:
        if self._current:
            self._current[1].close()
        self._current = None
        self._queue.clear()
        self.trace([])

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
            tracker.count(self._sampler.step, has_ended=self._status.has_ended)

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
            self._status.examined_at[suspect.key] = self._sampler.step
            investigation = self._investigation(suspect, can_step)
            if investigation is None:
                self._status.evidence.setdefault(suspect.key, Evidence())
                continue
            self._current, self._spent = (suspect, investigation), 0.0
            self._resume(None)
            while self._current and not can_step:
                self._resume(False)

    def _investigation(self, suspect: Suspect, can_step: bool) -> Investigation | None:
        sampler, gap = self._sampler, suspect.trend.gap
        if suspect.name == "tensor":
            tracker, count_grows = self._trackers[suspect.device], not suspect.is_count_flat
            return investigate_growth(tracker, sampler.step, gap, self.workload, sampler.collect, count_grows)
        places = Places(self._ignore)
        if can_step and suspect.name == "collected":
            return investigate_cycle(sampler.usage[suspect.device].probe, places, gap, sampler.collect)
        if suspect.is_seldom:
            return self._seldom.investigate(suspect, sampler.step, self.workload)
        if can_step and (read := self._reader_of(suspect)):
            collect, seconds = sampler.collect, self._window
            return investigate_host(suspect, read, places, self.workload, collect, seconds, sampler.step)
        return None

    def _reader_of(self, suspect: Suspect) -> Callable[[], int] | None:
        if suspect.name in _DEVICE_SERIES:
            counters = self._sampler.usage[suspect.device].probe.other_counters
            return lambda: counters()[suspect.name]
        if suspect.name in _HOST_SERIES:
            readers = self._sampler.host.readers | self._sampler.host.heaps
            return readers.get("native" if suspect.name == "python" else suspect.name) or readers["python"]
        return None

    def _resume(self, has_stepped: bool | None) -> None:
        if self._current is None:
            return
        suspect, investigation = self._current
        start, left = time.monotonic(), max(3, seconds_allowed(self._plan) - self._status.seconds)
        # In a script, the searches of one diagnosis share the time of one.
        Walk.latest = start + (max(1, MAX_SECONDS - self._spent) if self._plan.is_script else left)
        try:
            with collector_paused():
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
        self._current, evidence.named_at = None, self._status.taken - self._plan.settings.warmup
        earlier = self._status.evidence.get(suspect.key)
        if earlier and _are_of_other_lines(earlier, evidence):
            earlier = None
        # A workload that has ended has let go of its names.
        if earlier and not evidence.is_named and (earlier.is_named or not evidence.retainers):
            kept = {name: getattr(earlier, name) for name in _ABOUT_HOLDERS}
            if evidence.retainers:  # it has outlived the calls that held it
                kept |= {"local_depth": 0, "is_library_local": False}
            evidence = replace(evidence, **kept)
        evidence.kept_at = evidence.kept_at or (earlier.kept_at if earlier else None)
        if earlier is None or evidence.sites or evidence.ignored_sites or not earlier.sites:
            self._status.evidence[suspect.key] = evidence


def _are_of_other_lines(earlier: Evidence, later: Evidence) -> bool:
    before, now = ({(site.file, site.line) for site in one.sites} for one in (earlier, later))
    return bool(before and now) and before.isdisjoint(now)
