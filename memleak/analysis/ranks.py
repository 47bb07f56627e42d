"""Brings the results of a job's ranks together, and names the rank that failed first or that differs."""

import itertools
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low

from memleak.analysis.limits import require_measured
from memleak.analysis.verdict import judge
from memleak.capture.file import Recording
from memleak.capture.records import Cause, Ending, Plan
from memleak.model.results import Result, decide
from memleak.model.units import format_bytes
from memleak.system.stacks import waits_for_other_ranks

_OUTPUT_LINES = 10
_PEAK_RATIO, _PEAK_BYTES = 1.25, 1024**2


@dataclass(frozen=True)
class Outcome:
    """One rank's result, and what tells whether it brought the others down."""

    result: Result
    ending: Ending
    failed_at: float | None = None
    was_waiting: bool = False  # for other ranks, so one of those is more likely to blame
    blind_spots: list[str] = field(default_factory=list)  # what it could not measure, however long it ran
    job: int = 0  # equal for the ranks of one, where a command runs several


def outcome_of(recording: Recording, children: Sequence[Recording], ending: Ending) -> Outcome:
    result, header = judge(recording, children, ending), recording.header
    if failure := recording.status.failure:
        return Outcome(result, ending, failure.time, failure.is_in_collective)
    is_ended_by_launcher = ending.exit_code == -signal.SIGTERM
    if result.reason is None or header.is_finished or is_ended_by_launcher or ending.cause is Cause.OPERATOR:
        return Outcome(result, ending, blind_spots=recording.status.doubts)
    is_in_collective = any(waits_for_other_ranks(file) for file, _, _ in ending.stack[:1])
    is_waiting = ending.cause is Cause.TIMEOUT and (is_in_collective or header.question != header.answer)
    failed_at = ending.time if ending.cause in (Cause.ITSELF, Cause.TIMEOUT, Cause.UNKNOWN) else None
    return Outcome(result, ending, failed_at, is_waiting)


def merge(outcomes: Sequence[Outcome], plan: Plan) -> list[Result]:
    """Return a result for each outcome, in their order."""
    jobs = itertools.groupby(outcomes, key=lambda one: one.job)
    return [result for _, ranks in jobs for result in _merge_ranks(list(ranks), plan)]


def _merge_ranks(outcomes: Sequence[Outcome], plan: Plan) -> list[Result]:
    first = outcomes[0].result
    if first.verdict == "skipped" or first.bad_input:
        return [replace(first, rank=None)]
    faults = [(one.was_waiting, one.failed_at) for one in outcomes if one.failed_at is not None]
    culprits = [one for one in outcomes if faults and (one.was_waiting, one.failed_at) == min(faults)]
    set_aside = next(filter(None, (one.result.set_aside for one in outcomes)), None)
    results = [replace(_blamed(one, culprits), set_aside=set_aside) for one in outcomes]
    return _with_differences(require_measured(_with_expectations(results, plan.expected), plan.own_limits))


def _blamed(outcome: Outcome, culprits: Sequence[Outcome]) -> Result:
    """Return a rank's result. The errors of the others only follow from those of the culprits."""
    result = outcome.result
    if result.verdict in ("pass", "fail") or result.bad_input:
        return result
    if culprits and outcome not in culprits:
        names = " and ".join(f"rank {culprit.result.rank}" for culprit in culprits)
        verb = "hung" if culprits[0].ending.cause is Cause.TIMEOUT else "failed"
        reason = f"It could not finish, because {names} {verb}."
        return decide(replace(result, traceback=None), error=reason, findings_stand=False)
    lines = (
        line for line in outcome.ending.output.strip().splitlines() if line not in (result.traceback or "")
    )
    last = [line[:300] for line in lines][-_OUTPUT_LINES:]
    return replace(result, output="\n".join(last)) if result.verdict == "error" else result


def _with_expectations(ranks: Sequence[Result], expected: Sequence[str]) -> list[Result]:
    """Set `expected` and `ok`. A finding on any rank counts for all."""
    findings = [finding for result in ranks for finding in result.findings]
    all_appeared = all(any(finding.matches(wanted) for finding in findings) for wanted in expected)
    is_complete, judged = all(result.verdict in ("pass", "fail") for result in ranks), []
    for result in ranks:
        no_others = all(any(map(finding.matches, expected)) for finding in result.findings)
        # A rank without a verdict may be the one that would have shown the finding.
        ok = result.verdict in ("pass", "fail") and no_others and (all_appeared or not is_complete)
        judged.append(replace(result, expected=list(expected), ok=ok))
    return judged


def _problems(result: Result) -> set[tuple[str, str | None]]:
    # Only rank 0 inspects the checkpoints, so those set no rank apart.
    return {(f.kind, f.metric or f.resource) for f in result.findings if f.resource != "checkpoint"}


def _with_differences(ranks: Sequence[Result]) -> list[Result]:
    judged = [result for result in ranks if result.verdict in ("pass", "fail")]
    if len(judged) < 2:
        return list(ranks)
    usual_peak = median_low(result.metrics.get("peak_bytes", 0) for result in judged)

    def noted(result: Result) -> Result:
        spared = [str(other.rank) for other in judged if _problems(result) - _problems(other)]
        peak = result.metrics.get("peak_bytes", 0)
        if spared:
            others = f"rank {spared[0]} does" if len(spared) == 1 else f"ranks {', '.join(spared)} do"
            note = f"Rank {result.rank} differs: {others} not show this."
        elif peak > _PEAK_RATIO * usual_peak and peak - usual_peak > _PEAK_BYTES:
            own, usual = format_bytes(peak), format_bytes(usual_peak)
            note = f"Rank {result.rank} differs: it peaks at {own}, others at {usual}."
        else:
            return result
        return replace(result, notes=[note, *result.notes])

    return [noted(result) for result in ranks]
