"""What the samples of one process show: findings, notes, and doubts that stand in the way of a pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from memleak.analysis.cases import Case
from memleak.analysis.findings import finding_of
from memleak.analysis.growth import describe_rate
from memleak.analysis.limits import limit_findings
from memleak.analysis.pipeline import final_cases
from memleak.analysis.staying import notes_on_what_stays, with_holders
from memleak.analysis.trend import LEAST_STEPS, MAX_STEPS, MIN_STEPS, Run, assess
from memleak.capture import kinds
from memleak.capture.file import Recording
from memleak.capture.records import Role, Stop
from memleak.model import routine_notes
from memleak.model.results import Coverage, Finding, Result

# Why memleak cut a run short. It is said beside a finding too.
_CUT_SHORT = {
    Stop.TIME: "the time limit of {settings.max_time:g} s was reached",
    Stop.MOST_STEPS: f"the limit of {MAX_STEPS:,} steps was reached",
    Stop.GROWTH: "it had grown too much to continue",
    Stop.DANGER: "{status.room.danger}",
    Stop.PEER: "another rank had to stop",
}
_ENDED = {Stop.ENDED: "{subject} ended", Stop.INTERRUPTED: "it was interrupted"}
_SLOW_SECONDS = 10  # a run that took this long passes on a few steps, if its exact counters are flat
_FEWEST_RETRIES = 3  # samples with new ones. The first steps may well need one or two
Examined = tuple[Result, list[str]]


def examine(recording: Recording) -> Examined:
    """Return a draft of the result, and the doubts."""
    status, settings, steps = recording.status, recording.plan.settings, recording.steps
    cases, findings, doubts = final_cases(recording), list[Finding](), list[str]()
    notes = [*cases.excuses]
    for case in (case for case in cases.standing if case.suspect.is_growing):
        if doubt := _doubts_about(case):
            doubts += doubt
        else:
            findings.append(finding_of(case, _rounded_rate(case)))
        notes += _notes_about(case, is_finding=not doubt)
    is_lasting = any(case.suspect.is_growing and not case.suspect.trend.ended_at for case in cases.standing)
    if (
        is_lasting
        and any(f.kind == "growth" for f in findings)
        and steps < kinds.PATIENCE
        and settings.steps is None
    ):
        notes.append(routine_notes.MAY_BE_A_CACHE.format(f"{steps:,}"))
    findings += [*_retry_findings(recording, findings), *_limit_findings(recording), *status.facts.findings]
    suspected = {case.suspect.key for case in (*cases.standing, *cases.excused)}
    notes += [*_gpu_notes(recording), *notes_on_what_stays(recording, findings, suspected)]

    is_cut_short = status.stop is Stop.TIME
    least = LEAST_STEPS if settings.steps is None and _has_slow_steps(recording) else MIN_STEPS
    unsure = [case.suspect for case in cases.standing if not case.suspect.is_growing]
    if not findings and steps < least and steps == (settings.steps or steps):
        had = f"{steps}" if steps or not status.progress.taken else "only warm-up steps"
        doubts.append(f"A pass needs at least {least} measured steps, and this run had {had}.")
        doubts.append(_how_to_run(least, recording))
    elif not findings and steps >= least and unsure:
        doubts += [f"{suspect.subject} {suspect.trend.doubt}." for suspect in unsure]
        doubts.append(_how_to_run(4 * steps, recording))
    doubts += [*status.doubts, *_stepless_work(recording)]
    if steps < (settings.steps or 0):
        doubts.append(f"Only {steps:,} of the {settings.steps:,} steps ran.")
    if recording.plan.has_reduced_card:  # `fit` says itself how far a run went
        doubts = [*status.doubts]
    elif status.stop and (cause := (_CUT_SHORT | _ENDED).get(status.stop)):
        cause = cause.format(settings=settings, status=status, subject=recording.plan.subject.lower())
        if doubts or (status.stop in _CUT_SHORT and (findings or not recording.plan.pass_seconds)):
            remarks = notes if findings or not doubts else doubts
            length = _count_steps(steps, "measured ") if steps else _count_steps(status.progress.taken)
            remarks.insert(0, f"The run ended after {length} because {cause}.")
    bounds = {resource: _rounded_up(bound) for resource, bound in cases.found.bounds.items()}
    coverage = Coverage(steps, round(status.progress.seconds, 2), 1, bounds, is_cut_short)
    draft = replace(
        status.facts, steps=steps, warmup=settings.warmup, rank=recording.plan.rank, coverage=coverage
    )
    draft = replace(draft, metrics=recording.metrics, series=recording.series, holders=status.remains.holders)
    return replace(draft, findings=findings, notes=notes + status.facts.notes + cases.folds), list(
        dict.fromkeys(doubts)
    )


def _stepless_work(recording: Recording) -> Iterator[str]:
    """What a job does at its end, such as working out a score, counts only if that was most of the job."""
    status, seconds = recording.status, recording.status.progress.stepless_seconds
    if seconds and (status.stop is not Stop.ENDED or 2 * seconds > status.progress.seconds):
        yield f"It worked for {seconds:,} s after its {status.facts.counted}, which was not judged."
        yield "Name a function of that work with --step-on, or call memleak.step() in its loop."


def _has_slow_steps(recording: Recording) -> bool:
    """A server may have waited for most of its time, which says nothing of its health."""
    progress = recording.status.progress
    if progress.serves:
        return progress.cpu_seconds > _SLOW_SECONDS and not progress.counts_seconds
    return recording.status.stop is Stop.TIME or progress.seconds > _SLOW_SECONDS


def _rounded_up(bound: float) -> float:
    """Keep two digits."""
    unit = 10.0 ** (math.floor(math.log10(bound)) - 1)
    return float(f"{math.ceil(bound / unit) * unit:.2g}")


def _count_steps(count: int, kind: str = "") -> str:
    return f"{count:,} {kind}step{'s' * (count != 1)}"


def _doubts_about(case: Case) -> list[str]:
    """Say why growth that stands is no finding yet, if it is not."""
    subject, recording = case.suspect.subject, case.recording
    if case.steps_until_bound is not None:
        steps = 2 * max(case.steps_to_fill, case.steps)
        return [f"{subject} is still growing. {case.describe_bound()}", _how_to_run(steps, recording)]
    if case.is_unexamined or (not case.evidence.has_compared and case.may_be_cached_by_shape):
        other = "a log" if case.is_unexamined else "a cache"
        doubt = f"{subject} grows by {case.rate}, too late to distinguish a leak from {other}."
        return [doubt, _how_to_run(2 * case.steps, recording)]
    if case.is_scoped and recording.status.stop in (Stop.STEPS, Stop.INTERRUPTED):
        return [
            f"{subject} is growing in {case.holders.retainers[0]}, which is freed when that call returns."
        ]
    return []


def _notes_about(case: Case, *, is_finding: bool) -> Iterator[str]:
    if is_finding and case.lines.ignored_sites:
        yield case.ignored_note()
    if is_finding and case.is_untraced:
        subject = case.recording.plan.subject
        yield f"{subject} ended before the growth was traced. A longer run gives its line."
    if case.evidence.failure:
        yield f"The diagnosis is incomplete, because of {case.evidence.failure}"


def _how_to_run(steps: int, recording: Recording) -> str:
    settings = recording.plan.settings
    if recording.status.stop is Stop.TIME:
        seconds = settings.max_time * (steps + settings.warmup) / max(1, recording.steps + settings.warmup)
        return f"For a verdict, allow {steps:,} steps with --max-time {1.2 * seconds + 1:.0f}."
    if recording.status.stop is Stop.ENDED and (warmup := settings.warmup):  # which the loop counts too
        return f"For a verdict, run {steps + warmup:,} steps or more, of which {warmup} warm up."
    return f"For a verdict, run {steps:,} steps or more."


def _rounded_rate(case: Case) -> float | None:
    """Return the rate in a GPU's blocks, which are multiples of 512 bytes."""
    if case.suspect.kind is not kinds.TENSOR or case.lines.ignored_sites:
        return None
    allocated = (
        one for one in case.recording.series_of(kinds.ALLOCATED) if one.device == case.suspect.device
    )
    trends = (assess(one.steps, one.values, Run.HAS_ENDED) for one in allocated)
    return next((trend.per_step for trend in trends if trend.state == "growing"), None)


def _limit_findings(recording: Recording) -> Iterator[Finding]:
    status, plan = recording.status, recording.plan
    limits = {} if plan.role is Role.HELPER else plan.settings.limits
    for finding in limit_findings(recording.metrics, limits, status.facts.device):
        sites = status.diagnoses.peak_sites.get(finding.metric or "", [])
        yield with_holders(replace(finding, sites=sites), status.remains.holders)


def _retry_findings(recording: Recording, known: Sequence[Finding]) -> Iterator[Finding]:
    for series in recording.series_of(kinds.RETRIES):
        device, total = series.device, series.values[-1] - series.values[0]
        changes = zip(series.steps[1:], pairwise(series.values), strict=True)
        rises = [step for step, (before, after) in changes if after > before]
        is_explained = any(finding.device == device for finding in known)
        if len(rises) >= _FEWEST_RETRIES and rises[-1] > series.steps[-1] / 2 and not is_explained:
            message = f"The allocator on {device} had to flush its cache and retry {total:,} times."
            hint = kinds.fragmentation_hint(recording.status.expandable_setting)
            yield Finding("fragmentation", message, "tensor", device, hint=hint)


def _gpu_notes(recording: Recording) -> Iterator[str]:
    for series in recording.series_of(kinds.OOMS):
        if (total := series.values[-1] - series.values[0]) and not recording.has_run_out:
            yield f"The allocator on {series.device} ran out of memory {total:,} times."
    for series in recording.series_of(kinds.WHOLE_GPU):
        trend = assess(series.steps, series.values, Run.HAS_ENDED, kinds.DRIVER.limit)
        if trend.state == "growing":
            subject = kinds.DRIVER.subject.format(device=series.device)
            rate = describe_rate(kinds.DRIVER.resource, trend.per_step)
            yield f"{subject} grows by {rate}, but NVML does not report which process owns it."
