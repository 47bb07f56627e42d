"""From a capture to the cases that stand: find growth, excuse what is accepted, and fold symptoms."""

from dataclasses import dataclass, replace

from memleak.analysis.ages import between
from memleak.analysis.cases import Case
from memleak.analysis.growth import Found, Suspect, find_growth
from memleak.analysis.symptoms import HEAP_PER_BLOCK, cause_of
from memleak.analysis.trend import LEAST_STEPS, MIN_STEPS, Run
from memleak.capture import kinds
from memleak.capture.file import Recording
from memleak.capture.records import Role, Stop
from memleak.model import routine_notes

# Batches on their way to the parent move every counter of a helper, and its small leaks harm nobody.
_NOTABLE_BYTES = kinds.MIB
_EARLY_SHARE = 1 / 4  # of that, so that a diagnosis comes before it matters
_RESIDENT_PER_PEAK = 4  # malloc keeps what a step has freed, and larger blocks fit none of its holes


@dataclass
class Cases:
    standing: list[Case]
    excused: list[Case]
    excuses: list[str]
    folds: list[str]  # a note on each symptom
    found: Found


def cases_so_far(recording: Recording) -> Cases:
    """Judge a run that goes on."""
    return sort_out(recording, find_growth(recording, Run.GOES_ON, 0, recording.steps), _EARLY_SHARE)


def final_cases(recording: Recording) -> Cases:
    """Judge a run in which no more steps will come."""
    status, first, last = recording.status, 0, recording.steps
    run = Run.WAS_CUT if status.stop in (Stop.STEPS, Stop.TIME, Stop.MOST_STEPS, Stop.PEER) else Run.HAS_ENDED
    if status.stop is Stop.SETTLED:  # the steps after that review belong to the diagnosis
        run, last = Run.GOES_ON, status.progress.reviewed_at
    elif last < LEAST_STEPS:
        if not (status.stop is Stop.DANGER or recording.has_run_out):
            return sort_out(recording, Found(), 1)
        first = -recording.plan.settings.warmup  # so little was measured that the warm-up has to count
    return sort_out(recording, find_growth(recording, run, first, last), 1)


def sort_out(recording: Recording, found: Found, share: float = _EARLY_SHARE) -> Cases:
    """Excuses come first, or accepted growth would pass for the cause of growth that is not accepted."""
    cases, unexcused = Cases([], [], [], [], found), list[Case]()
    for case in (Case(one, recording) for one in found.suspects if _matters(one, recording, share)):
        excuse = case.excuse()
        (cases.excused if excuse else unexcused).append(case)
        cases.excuses += filter(None, [excuse])
    for case in unexcused:
        if (cause := cause_of(case, unexcused, cases.excused)) is None:
            if _follows_blocks(case.suspect, recording):
                doubt = case.suspect.trend.doubted("rises along with tensors that may yet be freed")
                case.suspect = replace(case.suspect, trend=doubt)
            cases.standing.append(case)
        elif case.suspect.is_growing:
            cases.folds.append(routine_notes.SAME_CAUSE.format(case.suspect.subject, case.rate))
            if case.suspect.kind.is_heap and cause.suspect.kind is kinds.TENSOR:
                cause.suspect = replace(cause.suspect, heap_per_step=case.suspect.trend.per_step)
    return cases


def _matters(suspect: Suspect, recording: Recording, share: float) -> bool:
    role, gain = recording.plan.role, suspect.trend.per_step * recording.steps
    if suspect.kind is kinds.RESIDENT and gain <= _RESIDENT_PER_PEAK * _rise_of_peak(recording):
        return False
    if suspect.kind.is_heap and (stage := suspect.trend.ended_at):  # as of tensors that an epoch gathers
        swing = sum(max(one.values) - min(one.values) for one in recording.series_of(kinds.BLOCKS))
        churn = suspect.kind.unsettled.total if suspect.kind.unsettled else 0  # of the libraries' own queues
        if suspect.trend.per_step * stage <= churn + swing * HEAP_PER_BLOCK.least:
            return False
    if role is Role.EVALUATION and suspect.kind is kinds.TENSOR:
        return suspect.is_growing or share < 1
    least = MIN_STEPS if suspect.kind.unit == "count" else _NOTABLE_BYTES
    return role not in (Role.HELPER, Role.EVALUATION) or (suspect.is_growing and gain >= share * least)


def _follows_blocks(suspect: Suspect, recording: Recording) -> bool:
    """Say whether the tensors that were gathered meanwhile account for a heap's growth."""
    if not (suspect.kind.is_heap and suspect.is_growing):
        return False
    since, last = suspect.trend.since, recording.steps
    parts = (between(one, since, last).values for one in recording.series_of(kinds.BLOCKS))
    gathered = sum(values[-1] - min(values) for values in parts if values)
    return (
        gathered >= LEAST_STEPS and suspect.trend.per_step * (last - since) <= gathered * HEAP_PER_BLOCK.least
    )


def _rise_of_peak(recording: Recording) -> int:
    """Return by how much the host's highest step has risen since the first that was measured."""
    on_host = (one for one in recording.series_of(kinds.PEAK) if not one.device.startswith("cuda"))
    return sum(one.values[-1] - one.values[0] for one in on_host)
