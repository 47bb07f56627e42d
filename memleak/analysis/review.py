"""Tells a measured process what to do next: go on, trace, diagnose or stop."""

import logging
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from memleak.analysis.cases import Case
from memleak.analysis.growth import Found, Suspect, describe_rate
from memleak.analysis.pipeline import Cases, cases_so_far, final_cases, sort_out
from memleak.analysis.symptoms import cause_of
from memleak.analysis.trend import LEAST_STEPS, MAX_STEPS, MIN_ADAPTIVE_STEPS, MIN_STEPS, Trend
from memleak.capture import kinds
from memleak.capture.file import Recording
from memleak.capture.records import Evidence, Plan, Status, Stop

CHECK_SECONDS = 0.1  # between two checks of the time and the headroom, where memleak takes the steps
LOOK_AHEAD = 3  # times the last such interval, for which a check makes sure of the headroom
_FIRST_REVIEW = 4
_CALM_LEAP = 8  # times the steps so far, by which a run is reviewed again even if no counter moves
_FEWEST_RISES = 4
_HEAP_WARM_UP = 16  # steps in which any heap grows
_RECOGNISED_SHARE = 0.75  # of the patience. Growth is recognised some time after it began
# Further diagnoses of a script wait while those so far have taken more than this share of its time.
_OWN_SHARE = 0.1
_OWN_SECONDS = 3  # that they may always take, or a short script would have only its first
_NEVER = 2**62
_log = logging.getLogger("memleak")


@dataclass(frozen=True)
class Instruction:
    """The answer to a check-in."""

    wait: int | None = _NEVER  # steps until the next one, or None when no more steps are needed
    reviewed_at: int = 0
    next_review: int = _NEVER
    stop: Stop | None = None
    trace: list[str] = field(default_factory=list)  # the devices whose allocations get stacks
    follow: list[str] = field(default_factory=list)  # those on which the origins of blocks are followed
    diagnose: list[Suspect] = field(default_factory=list)
    may_step: bool = True  # for the diagnosis
    early_review: int = _NEVER  # from which the next comes sooner, if any counter has moved

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Instruction":
        due = [Suspect(**one | {"trend": Trend(**one["trend"])}) for one in plain["diagnose"]]
        return replace(cls(**plain), diagnose=due, stop=plain["stop"] and Stop(plain["stop"]))


class Reviewer:
    """Reviews one process's series at growing intervals, and remembers what it suspects."""

    def __init__(self, *, may_die: bool = False) -> None:
        """A process that `may_die` has its tensors diagnosed early, so that its capture has their lines."""
        self._may_die = may_die
        self.suspects: list[Suspect] = []  # that are no symptoms, and could yet be held against it
        self._found = Found()
        self._traced: set[str] = set()
        self._growing_since: dict[str, int] = {}  # by a suspect's key
        self._floor, self._has_risen_late = math.inf, False  # of the CPU's tensors
        self._reviewed_at, self._next_review = 0, _FIRST_REVIEW
        self._checked = (0, 0.0, 1)  # steps, seconds, and the steps until the next check
        self._has_concluded = False

    def instruct(
        self, recording: Recording, *, may_diagnose: bool = True, may_settle: bool = True
    ) -> Instruction:
        """Return what this process should do, were it alone."""
        status, step = recording.status, recording.steps
        if status.stop:
            return self._after_stop(recording)
        due: list[Suspect] = []
        stop = Stop.STEPS if step == recording.plan.settings.steps else None
        is_due = step >= (self._next_review if status.progress.is_sampled else self._latest_review(recording))
        if is_due and not (stop or status.diagnoses.is_busy):
            self._review(recording)
            if may_diagnose:
                self._choose_traced()
                due = list({one.key: one for one in self.suspects if self._is_due(recording, one)}.values())
        if not (stop or due or recording.plan.role.runs_by_itself):
            stop = self._reason_to_stop(recording, may_settle)
        return self._instruction(recording, 0 if due else self._wait(recording), due, stop)

    def _latest_review(self, recording: Recording) -> int:
        """Another review of samples that have not moved would only come to the same."""
        plan, progress = recording.plan, recording.status.progress
        if self._found.suspects or self._found.resized or self._traced or plan.pass_seconds:
            return self._next_review
        is_free = plan.rank is None and not progress.may_end  # ranks check in together
        ends_unasked = plan.role.runs_by_itself or (is_free and plan.settings.steps is not None)
        leap = _CALM_LEAP * self._reviewed_at * ends_unasked
        return max(self._next_review, leap, MIN_ADAPTIVE_STEPS * (is_free and not plan.role.runs_by_itself))

    def _instruction(
        self, recording: Recording, wait: int | None, due: list[Suspect], stop: Stop | None = None
    ) -> Instruction:
        for suspect in due:
            log(recording, f"diagnosing: {suspect.subject}")
        followed = (
            self._found.resized if self._reviewed_at >= LEAST_STEPS and not recording.status.stop else []
        )
        reviews, traced = (self._reviewed_at, self._latest_review(recording)), sorted(self._traced)
        return Instruction(wait, *reviews, stop, traced, followed, due, early_review=self._next_review)

    def _take_up(self, cases: Cases, plan: Plan) -> None:
        excused = (case for case in cases.excused if not (case.is_tolerated or case.suspect.is_afresh))
        open_ = [*cases.standing, *(case for case in excused if not cause_of(case, cases.standing, ()))]
        # `fit` asks only about tensors, and a diagnosis of the rest would take its time.
        wanted = (case for case in open_ if case.suspect.kind is kinds.TENSOR or not plan.has_reduced_card)
        self._found, self.suspects = cases.found, [case.suspect for case in wanted]

    def _review(self, recording: Recording) -> None:
        earlier, step = self._reviewed_at, recording.steps
        self._reviewed_at, self._next_review = step, 1 << step.bit_length()
        if (
            recording.plan.role.runs_by_itself
        ):  # it may end at any step, and a leak that starts late needs its line
            self._next_review = min(self._next_review, step + max(2 * MIN_STEPS, step // 8))
            self._note_floor(recording, earlier)
        self._take_up(cases_so_far(recording), recording.plan)
        keys = (suspect.key for suspect in self.suspects if suspect.is_rising)
        self._growing_since = {key: self._growing_since.get(key, step) for key in keys}
        for suspect in self.suspects:
            rate = describe_rate(suspect.kind.resource, round(suspect.trend.per_step, 2))
            growth = f"grows by {rate}; a cache would have filled by step {suspect.patience:,}"
            state = growth if suspect.is_growing else suspect.trend.doubt
            log(recording, f"suspected: {suspect.subject} {state}")
        if not self.suspects:
            log(recording, f"nothing grows; a pass needs {MIN_ADAPTIVE_STEPS} steps")

    def _note_floor(self, recording: Recording, since: int) -> None:
        for one in (one for one in recording.series_of(kinds.TENSOR) if one.device == "cpu"):
            floor = min(one.values[bisect_right(one.steps, since) :], default=self._floor)
            self._has_risen_late |= since >= MIN_STEPS and floor > self._floor
            self._floor = floor

    def _choose_traced(self) -> None:
        """Trace the devices whose tensors rise, for as long as they are suspected."""
        tensors = [suspect for suspect in self.suspects if suspect.kind is kinds.TENSOR]
        rising = {suspect.device for suspect in tensors if suspect.is_rising or not suspect.trend.noise}
        self._traced = rising | (self._traced & {suspect.device for suspect in tensors})
        if self._has_risen_late:  # the next rise may be an epoch away, and tracing the CPU costs little
            self._traced.add("cpu")

    def _is_ripe(self, recording: Recording, suspect: Suspect) -> bool:
        """Say whether it has grown for longer than a cache would."""
        is_adaptive = recording.plan.settings.steps is None or recording.plan.role.runs_by_itself
        return is_adaptive and self._reviewed_at >= suspect.patience

    def _is_due(self, recording: Recording, suspect: Suspect) -> bool:
        status, since = recording.status, self._growing_since.get(suspect.key)
        last, is_tensor = status.diagnoses.examined_at.get(suspect.key, 0), suspect.kind is kinds.TENSOR
        if suspect.trend.ended_at:
            return False
        known = status.diagnoses.evidence.get(suspect.key, Evidence())
        if suspect.is_seldom and (status.progress.may_end or suspect.is_growing):
            has_time = not last or has_time_to_diagnose(status)
            return not known.holders.is_named and has_time and self._reviewed_at - last > suspect.trend.gap
        if suspect.kind.is_heap and not (known.has_compared or known.failure):
            last = 0  # its names were only weighed
        # Only its holder can tell a library's own loop from a leak, and that is gone when the call returns.
        if is_tensor and not last and status.progress.counts_calls and suspect.trend.rises >= _FEWEST_RISES:
            return suspect.device in self._traced
        if since is None or not (suspect.is_growing or suspect.device in self._traced):
            return False
        if is_tensor:
            is_early_wanted = status.progress.may_end or self._may_die or self._reviewed_at >= MIN_STEPS
        else:
            # Seconds are often those of a set-up, which tracing would slow.
            least = 2 * MIN_STEPS if status.progress.counts_seconds else _HEAP_WARM_UP
            is_early_wanted = status.progress.may_end and self._reviewed_at >= least
        # Tensors that grow anew, long after others were diagnosed, are as good as never diagnosed.
        is_another = is_tensor and suspect.is_growing and since >= 4 * last
        if is_early_wanted and (is_another or not last):
            return True
        if recording.plan.role.runs_by_itself and not has_time_to_diagnose(status):
            return False
        has_ripened = self._is_ripe(recording, suspect) and last < suspect.patience
        # What grows in the first epoch is often not what leaks, and the names may be gone at the end.
        is_stale = self._reviewed_at >= (2 if is_tensor and status.progress.may_end else 4) * last
        return has_ripened or (is_early_wanted and (is_stale or last < since))

    def _wait(self, recording: Recording) -> int:
        plan, progress = recording.plan, recording.status.progress
        review = _NEVER if recording.status.diagnoses.is_busy else self._latest_review(recording)
        wait = min(review, plan.settings.steps or _NEVER) - recording.header.step
        taken, seconds, interval = self._checked
        if steps := progress.taken - taken:
            pace = steps / max(progress.seconds - seconds, 1e-9)
            interval = min(int(CHECK_SECONDS * pace), LOOK_AHEAD * steps)
            self._checked = progress.taken, progress.seconds, interval
        return max(1, wait if plan.role.runs_by_itself else min(wait, interval))

    def _reason_to_stop(self, recording: Recording, may_settle: bool) -> Stop | None:
        status, settings = recording.status, recording.plan.settings
        if status.room.danger or settings.steps is not None:
            return Stop.DANGER if status.room.danger else None
        cases = sort_out(recording, self._found)  # with the evidence that has come since the review
        growing = [
            case
            for case in (*cases.standing, *cases.excused)
            if case.suspect.is_growing and not case.is_tolerated
        ]
        if (
            not status.diagnoses.is_busy
            and self._is_settled(recording, cases.standing, growing)
            and (may_settle or growing)
        ):
            return Stop.SETTLED
        if status.progress.seconds > settings.max_time:
            return Stop.TIME
        is_slow = status.progress.seconds > (recording.plan.pass_seconds or math.inf)
        if is_slow and not self.suspects and self._reviewed_at >= LEAST_STEPS:
            return Stop.TIME
        if any(case.steps_until_bound is not None for case in growing):
            return None
        if status.room.is_too_little and growing:
            return Stop.GROWTH
        return Stop.MOST_STEPS if self._reviewed_at >= MAX_STEPS else None

    def _is_settled(self, recording: Recording, standing: Sequence[Case], growing: Sequence[Case]) -> bool:
        """Say whether more steps could no longer change the verdict of the last review."""
        status, settings = recording.status, recording.plan.settings
        if not all(self._is_ripe(recording, case.suspect) for case in growing):
            return False
        held = [case for case in standing if case.suspect.is_growing]
        if not held:
            return not standing and self._reviewed_at >= MIN_ADAPTIVE_STEPS
        affordable = (
            status.progress.taken
            * (settings.max_time - status.progress.seconds)
            / max(status.progress.seconds, 1e-9)
        )
        # A container that will fill in time is left to, so that the plateau is measured and not assumed.
        return any(case.steps_until_bound is None or case.steps_until_bound > affordable for case in held)

    def is_sure_of_a_leak(self, recording: Recording) -> bool:
        """Say whether diagnosed growth has outlasted any cache, or will use up the memory before it could."""
        may_be_loading = recording.status.progress.counts_seconds
        return not (recording.status.diagnoses.is_busy or recording.status.stop) and any(
            case.suspect.key in recording.status.diagnoses.evidence
            and case.suspect.key in self._growing_since
            and not case.is_scoped
            and (
                self._has_lasted(case.suspect)
                or (not may_be_loading and case.runs_out_within(4 * case.suspect.patience))
            )
            for case in sort_out(recording, self._found).standing
            if case.suspect.is_growing
        )

    def _has_lasted(self, suspect: Suspect) -> bool:
        return self._reviewed_at - self._growing_since[suspect.key] >= _RECOGNISED_SHARE * suspect.patience

    def _after_stop(self, recording: Recording) -> Instruction:
        """Have the final suspects diagnosed. Any further steps only serve that."""
        status, plan, due = recording.status, recording.plan, []
        if not self._has_concluded and status.stop:
            log(recording, f"measuring stopped: {status.room.danger or status.stop.value}")
        if not self._has_concluded and status.stop is not Stop.SETTLED:
            self._take_up(final_cases(recording), plan)
            self._choose_traced()
            # Heap diagnoses are slow, so one that is recent enough is not made again.
            recent = [
                key for key, step in status.diagnoses.examined_at.items() if step >= recording.steps / 4
            ]
            growing = (
                suspect for suspect in self.suspects if suspect.is_growing and not suspect.trend.ended_at
            )
            due = [
                one for one in growing if one.kind is kinds.TENSOR or one.is_seldom or one.key not in recent
            ]
        self._has_concluded = True
        has_own_peers = (
            plan.role.runs_by_itself and plan.rank is not None
        )  # which would not take the same steps
        is_late = status.progress.seconds > seconds_allowed(plan)
        may_step = not (status.progress.has_ended or status.room.danger or has_own_peers or is_late)
        wait = 0 if due else 1 if status.diagnoses.is_busy and may_step else None
        return replace(self._instruction(recording, wait, due), may_step=may_step)


def has_time_to_diagnose(status: Status) -> bool:
    return status.diagnoses.seconds <= max(_OWN_SECONDS, _OWN_SHARE * status.progress.seconds)


def seconds_allowed(plan: Plan) -> float:
    """Return how long a workload may be stepped in all. A diagnosis gets a little beyond `max_time`."""
    is_bounded = plan.settings.steps is None and not plan.role.runs_by_itself
    return plan.settings.max_time + max(3, plan.settings.max_time / 10) if is_bounded else math.inf


def in_lockstep(wanted: Sequence[Instruction], *, has_lost_peer: bool = False) -> list[Instruction]:
    """Return instructions under which all ranks take the same steps, from what each would do alone."""
    stops = {one.stop for one in wanted}
    must_stop = has_lost_peer or stops == {Stop.SETTLED} or bool(stops - {None, Stop.SETTLED})
    may_step = not has_lost_peer and all(one.may_step for one in wanted)
    waits = [one.wait for one in wanted if one.wait is not None]
    wait = min(waits, default=None) if may_step or 0 in waits else None
    stopped = (replace(one, stop=(one.stop or Stop.PEER) if must_stop else None) for one in wanted)
    return [replace(one, wait=wait, may_step=may_step) for one in stopped]


def log(recording: Recording, decision: str) -> None:
    """Log a decision about a process, which `--verbose` shows."""
    rank, child = recording.plan.rank, recording.status.child
    who = [recording.plan.name, *([] if rank is None else [f"rank {rank}"]), *([child.name] if child else [])]
    _log.debug("%s, step %d: %s", ", ".join(who), recording.steps, decision)
