"""Tells a measured process what to do next: go on, trace, diagnose or stop."""

import logging
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from memleak.analysis.cases import Case, cases_of, current_suspects, final_suspects
from memleak.analysis.growth import Suspect, describe_rate
from memleak.analysis.heaps import HEAP_WARM_UP
from memleak.analysis.trend import LEAST_STEPS, MAX_STEPS, MIN_ADAPTIVE_STEPS, MIN_STEPS
from memleak.capture.file import Recording
from memleak.capture.records import Plan, Status, Stop

CHECK_SECONDS = 0.1  # between two checks of the time and the headroom, where memleak takes the steps
_FIRST_REVIEW = 4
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
    diagnose: list[Suspect] = field(default_factory=list)
    may_step: bool = True  # for the diagnosis


class Reviewer:
    """Reviews one process's series at growing intervals, and remembers what it suspects."""

    def __init__(self, *, may_die: bool = False) -> None:
        """A process that `may_die` has its tensors diagnosed early, so that its capture has their lines."""
        self._may_die = may_die
        self.suspects: list[Suspect] = []
        self._traced: set[str] = set()
        self._growing_since: dict[str, int] = {}  # by a suspect's key
        self._floor, self._has_risen_late = math.inf, False  # of the CPU's tensors
        self._reviewed_at, self._next_review = 0, _FIRST_REVIEW
        self._checked = (0, 0.0)  # steps and seconds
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
        if not stop and step >= self._next_review and not status.is_diagnosing:
            self._review(recording)
            if may_diagnose:
                self._choose_traced()
                due = list({one.key: one for one in self.suspects if self._is_due(recording, one)}.values())
        if not (stop or due or recording.plan.is_script):
            stop = self._reason_to_stop(recording, may_settle)
        return replace(self._instruction(recording, 0 if due else self._wait(recording), due), stop=stop)

    def _instruction(self, recording: Recording, wait: int | None, due: list[Suspect]) -> Instruction:
        for suspect in due:
            log(recording, f"diagnosing: {suspect.subject}")
        return Instruction(wait, self._reviewed_at, self._next_review, None, sorted(self._traced), due)

    def _review(self, recording: Recording) -> None:
        earlier, step = self._reviewed_at, recording.steps
        self._reviewed_at, self._next_review = step, 1 << step.bit_length()
        if recording.plan.is_script:  # it may end at any step, and a leak that starts late needs its line
            self._next_review = min(self._next_review, step + max(MIN_ADAPTIVE_STEPS, step // 8))
            self._note_floor(recording, earlier)
        self.suspects = current_suspects(recording)
        keys = (suspect.key for suspect in self.suspects if suspect.is_rising)
        self._growing_since = {key: self._growing_since.get(key, step) for key in keys}
        for suspect in self.suspects:
            rate = describe_rate(suspect.rule.resource, round(suspect.trend.per_step, 2))
            growth = f"grows by {rate}; a cache would have filled by step {suspect.patience:,}"
            state = growth if suspect.is_growing else suspect.trend.doubt
            log(recording, f"suspected: {suspect.subject} {state}")
        if not self.suspects:
            log(recording, f"nothing grows; a pass needs {MIN_ADAPTIVE_STEPS} steps")

    def _note_floor(self, recording: Recording, since: int) -> None:
        for one in (one for one in recording.series if (one.name, one.device) == ("tensor", "cpu")):
            floor = min(one.values[bisect_right(one.steps, since) :], default=self._floor)
            self._has_risen_late |= since >= MIN_STEPS and floor > self._floor
            self._floor = floor

    def _choose_traced(self) -> None:
        """Trace the devices whose tensors rise, for as long as they are suspected."""
        tensors = [suspect for suspect in self.suspects if suspect.name == "tensor"]
        rising = {suspect.device for suspect in tensors if suspect.is_rising or not suspect.trend.noise}
        self._traced = rising | (self._traced & {suspect.device for suspect in tensors})
        if self._has_risen_late:  # the next rise may be an epoch away, and tracing the CPU costs little
            self._traced.add("cpu")

    def _is_ripe(self, recording: Recording, suspect: Suspect) -> bool:
        """Say whether it has grown for longer than a cache would."""
        is_adaptive = recording.plan.settings.steps is None or recording.plan.is_script
        return is_adaptive and self._reviewed_at >= suspect.patience

    def _is_due(self, recording: Recording, suspect: Suspect) -> bool:
        status, since = recording.status, self._growing_since.get(suspect.key)
        last, is_tensor = status.examined_at.get(suspect.key, 0), suspect.name == "tensor"
        if suspect.is_seldom and (status.may_end or suspect.is_growing):
            is_named = suspect.key in status.evidence and status.evidence[suspect.key].is_named
            has_time = not last or has_time_to_diagnose(status)
            return not is_named and has_time and self._reviewed_at - last > suspect.trend.gap
        if since is None or not (suspect.is_growing or suspect.device in self._traced):
            return False
        if is_tensor:
            is_early_wanted = status.may_end or self._may_die or self._reviewed_at >= MIN_STEPS
        else:
            is_early_wanted = status.may_end and self._reviewed_at >= HEAP_WARM_UP
        if is_early_wanted and not last:
            return True
        if recording.plan.is_script and not has_time_to_diagnose(status):
            return False
        has_ripened = self._is_ripe(recording, suspect) and last < suspect.patience
        # What grows in the first epoch is often not what leaks, and the names may be gone at the end.
        is_stale = self._reviewed_at >= (2 if is_tensor and status.may_end else 4) * last
        return has_ripened or (is_early_wanted and (is_stale or last < since))

    def _wait(self, recording: Recording) -> int:
        status, plan = recording.status, recording.plan
        upcoming = min(_NEVER if status.is_diagnosing else self._next_review, plan.settings.steps or _NEVER)
        wait = upcoming - recording.steps
        if not plan.is_script:
            (taken, seconds), self._checked = self._checked, (status.taken, status.seconds)
            pace = (status.taken - taken) / max(status.seconds - seconds, 1e-9)
            wait = min(wait, int(CHECK_SECONDS * pace), status.taken // 2)
        return max(1, wait)

    def _reason_to_stop(self, recording: Recording, may_settle: bool) -> Stop | None:
        status, settings = recording.status, recording.plan.settings
        if status.danger or settings.steps is not None:
            return Stop.DANGER if status.danger else None
        growing = [case for case in cases_of(recording, self.suspects) if case.suspect.is_growing]
        if not status.is_diagnosing and self._is_settled(recording, growing) and (may_settle or growing):
            return Stop.SETTLED
        if status.seconds > settings.max_time:
            return Stop.TIME
        is_slow = status.seconds > (recording.plan.pass_seconds or math.inf)
        if is_slow and not self.suspects and self._reviewed_at >= LEAST_STEPS:
            return Stop.TIME
        if any(case.steps_until_bound is not None for case in growing):
            return None
        if status.has_grown_plenty and growing:
            return Stop.GROWTH
        return Stop.MOST_STEPS if self._reviewed_at >= MAX_STEPS else None

    def _is_settled(self, recording: Recording, growing: Sequence[Case]) -> bool:
        """Say whether more steps could no longer change the verdict of the last review."""
        status, settings = recording.status, recording.plan.settings
        if not all(self._is_ripe(recording, case.suspect) for case in growing):
            return False
        held = [case for case in growing if not case.excuse()]
        if not held:
            return len(growing) == len(self.suspects) and self._reviewed_at >= MIN_ADAPTIVE_STEPS
        affordable = status.taken * (settings.max_time - status.seconds) / max(status.seconds, 1e-9)
        # A container that will fill in time is left to, so that the plateau is measured and not assumed.
        return any(case.steps_until_bound is None or case.steps_until_bound > affordable for case in held)

    def is_sure_of_a_leak(self, recording: Recording) -> bool:
        """Say whether diagnosed growth has outlasted any cache, or will use up the memory before it could."""
        return not (recording.status.is_diagnosing or recording.status.stop) and any(
            case.suspect.key in recording.status.evidence
            and not (case.excuse() or case.is_scoped)
            and (self._has_lasted(case.suspect) or case.runs_out_within(4 * case.suspect.patience))
            for case in cases_of(recording, [suspect for suspect in self.suspects if suspect.is_growing])
        )

    def _has_lasted(self, suspect: Suspect) -> bool:
        """Growth is recognised some time after it began, so it need not have been seen for all that long."""
        return self._reviewed_at - self._growing_since[suspect.key] >= 0.75 * suspect.patience

    def _after_stop(self, recording: Recording) -> Instruction:
        """Have the final suspects diagnosed. Any further steps only serve that."""
        status, plan, due = recording.status, recording.plan, []
        if not self._has_concluded and status.stop:
            log(recording, f"measuring stopped: {status.danger or status.stop.value}")
        if not self._has_concluded and status.stop is not Stop.SETTLED:
            self.suspects, _ = final_suspects(recording)
            self._choose_traced()
            # Heap diagnoses are slow, so one that is recent enough is not made again.
            recent = [key for key, step in status.examined_at.items() if step >= recording.steps / 4]
            growing = (suspect for suspect in self.suspects if suspect.is_growing)
            due = [one for one in growing if one.name == "tensor" or one.is_seldom or one.key not in recent]
        self._has_concluded = True
        has_own_peers = plan.is_script and plan.rank is not None  # which would not take the same steps
        is_late = status.seconds > seconds_allowed(plan)
        may_step = not (status.has_ended or status.danger or has_own_peers or is_late)
        wait = 0 if due else 1 if status.is_diagnosing and may_step else None
        return replace(self._instruction(recording, wait, due), may_step=may_step)


def has_time_to_diagnose(status: Status) -> bool:
    return status.own_seconds <= max(_OWN_SECONDS, _OWN_SHARE * status.seconds)


def seconds_allowed(plan: Plan) -> float:
    """Return how long a workload may be stepped in all. A diagnosis gets a little beyond `max_time`."""
    is_bounded = plan.settings.steps is None and not plan.is_script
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
