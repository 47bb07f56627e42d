"""What the samples of one process show: findings, notes, and doubts that stand in the way of a pass."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from memleak.analysis.cases import Case, cases_of, final_suspects, slacks_of
from memleak.analysis.findings import finding_of
from memleak.analysis.growth import FRAGMENTATION_HINT, PATIENCE, RULES, describe_rate, smallest_rates
from memleak.analysis.limits import limit_findings
from memleak.analysis.staying import add_what_stays
from memleak.analysis.trend import LEAST_STEPS, MAX_STEPS, MIN_STEPS, assess
from memleak.capture.file import Recording
from memleak.capture.records import Stop
from memleak.model.results import Coverage, Finding, Result, Series

# Why memleak cut a run short. It is said beside a finding too.
_CUT_SHORT = {
    Stop.TIME: "the time limit of {settings.max_time:g} s was reached",
    Stop.MOST_STEPS: f"the limit of {MAX_STEPS:,} steps was reached",
    Stop.GROWTH: "it had grown too much to go on",
    Stop.DANGER: "{status.danger}",
    Stop.PEER: "another rank had to stop",
}
_ENDED = {Stop.ENDED: "{subject} ended", Stop.INTERRUPTED: "it was interrupted"}
_SLOW_SECONDS = 10  # a run that took this long passes on a few steps, if its exact counters are flat
Examined = tuple[Result, list[str]]


def examine(recording: Recording) -> Examined:
    """Return a draft of the result, and the doubts."""
    status, settings, steps = recording.status, recording.plan.settings, recording.steps
    suspects, notes = final_suspects(recording)
    draft = replace(status.facts, steps=steps, warmup=settings.warmup, rank=recording.plan.rank)
    draft = replace(draft, metrics=recording.metrics, series=recording.series, findings=[], notes=notes)
    doubts: list[str] = []
    for case in cases_of(recording, [suspect for suspect in suspects if suspect.is_growing]):
        _add_case(draft, doubts, case, recording)
    if any(f.kind == "growth" for f in draft.findings) and steps < PATIENCE and settings.steps is None:
        notes.append(f"A cache that takes over {steps:,} steps to fill would look the same.")
    for series in recording.series:
        _add_gpu_symptom(draft, series)
    for finding in limit_findings(draft.metrics, {} if status.is_helper else settings.limits, draft.device):
        draft.findings.append(replace(finding, sites=status.peak_sites.get(finding.metric or "", [])))
    draft.findings.extend(status.facts.findings)
    add_what_stays(draft, recording, {suspect.key for suspect in suspects})

    is_cut_short = status.stop is Stop.TIME
    rates = smallest_rates(recording.series, slacks_of(recording), suspects)
    coverage = Coverage(steps, round(status.seconds, 2), 1, rates, is_cut_short)
    draft = replace(draft, coverage=coverage, holders=status.holders)
    is_slow = settings.steps is None and (is_cut_short or status.seconds > _SLOW_SECONDS)
    least = LEAST_STEPS if is_slow else MIN_STEPS
    if not draft.findings and steps < least and steps == (settings.steps or steps):
        had = f"{steps}" if steps or not status.taken else "only warm-up steps"
        doubts.append(f"A pass needs at least {least} measured steps, and this run had {had}.")
        doubts.append(_how_to_run(least, recording))
    elif not draft.findings and steps >= least and (unsure := [s for s in suspects if not s.is_growing]):
        doubts += [f"{suspect.subject} {suspect.trend.doubt}." for suspect in unsure]
        doubts.append(_how_to_run(4 * steps, recording))
    doubts += status.doubts
    if steps < (settings.steps or 0):
        doubts.append(f"Only {steps:,} of the {settings.steps:,} steps ran.")
    if status.stop and (cause := (_CUT_SHORT | _ENDED).get(status.stop)):
        cause = cause.format(settings=settings, status=status, subject=recording.plan.subject.lower())
        if doubts or (status.stop in _CUT_SHORT and (draft.findings or not recording.plan.pass_seconds)):
            remarks = notes if draft.findings or not doubts else doubts
            length = _count_steps(steps, "measured ") if steps else _count_steps(status.taken)
            remarks.insert(0, f"The run ended after {length} because {cause}.")
    notes += status.facts.notes
    return draft, list(dict.fromkeys(doubts))


def _count_steps(count: int, kind: str = "") -> str:
    return f"{count:,} {kind}step{'s' * (count != 1)}"


def _add_case(draft: Result, doubts: list[str], case: Case, recording: Recording) -> None:
    if excuse := case.excuse():
        draft.notes.append(excuse)
    elif case.steps_until_bound is not None:
        doubts.append(f"{case.suspect.subject} is still growing. {case.describe_bound()}")
        doubts.append(_how_to_run(2 * max(case.steps_to_fill, case.steps), recording))
    elif case.evidence.is_one_off and recording.status.stop in (Stop.ENDED, Stop.STEPS, Stop.INTERRUPTED):
        doubts.append(f"{case.suspect.subject} climbs, but all except one rise has been freed before.")
        doubts.append(_how_to_run(2 * recording.steps, recording))
    elif case.is_unexamined:
        rate = describe_rate("python", round(case.per_step, 2))
        doubts.append(f"{case.suspect.subject} grows by {rate}, too late to tell a leak from a log.")
        doubts.append(_how_to_run(2 * recording.steps, recording))
    elif case.is_scoped and recording.status.stop in (Stop.STEPS, Stop.INTERRUPTED):
        holder = case.evidence.retainers[0]
        doubts.append(f"{case.suspect.subject} is growing in {holder}, which goes when that call returns.")
    else:
        draft.findings.append(finding_of(case, _rounded_rate(case, recording.series)))
        if case.evidence.ignored_sites:
            draft.notes.append(case.ignored_note())
        if case.is_untraced:
            subject = recording.plan.subject
            draft.notes.append(f"{subject} ended before the growth was traced. A longer run gives its line.")
    if case.evidence.failure:
        draft.notes.append(f"The diagnosis is incomplete, because it met {case.evidence.failure}")


def _how_to_run(steps: int, recording: Recording) -> str:
    settings = recording.plan.settings
    if recording.status.stop is Stop.TIME:
        seconds = settings.max_time * (steps + settings.warmup) / max(1, recording.steps + settings.warmup)
        return f"To settle it, allow {steps:,} steps with --max-time {1.2 * seconds + 1:.0f}."
    if recording.status.stop is Stop.ENDED and (warmup := settings.warmup):  # which the loop counts too
        return f"To settle it, run {steps + warmup:,} steps or more, of which {warmup} warm up."
    return f"To settle it, run {steps:,} steps or more."


def _rounded_rate(case: Case, all_series: Sequence[Series]) -> float | None:
    """Return the rate in a GPU's blocks, which are multiples of 512 bytes."""
    if case.suspect.name != "tensor" or case.evidence.ignored_sites:
        return None
    allocated = (one for one in all_series if (one.name, one.device) == ("allocated", case.suspect.device))
    trends = (assess(one.steps, one.values, final=True) for one in allocated)
    return next((trend.per_step for trend in trends if trend.state == "growing"), None)


def _add_gpu_symptom(draft: Result, series: Series) -> None:
    """Judge a GPU counter that is no matter of steady growth."""
    device, total = series.device, series.values[-1] - series.values[0]
    if series.name == "retries":
        changes = zip(series.steps[1:], pairwise(series.values), strict=True)
        rises = [step for step, (before, after) in changes if after > before]
        is_explained = any(finding.device == device for finding in draft.findings)
        if len(rises) >= 3 and rises[-1] > series.steps[-1] / 2 and not is_explained:
            message = f"The allocator on {device} had to flush its cache and retry {total:,} times."
            finding = Finding("fragmentation", message, "tensor", device, hint=FRAGMENTATION_HINT)
            draft.findings.append(finding)
    elif series.name == "ooms" and total:
        draft.notes.append(f"The allocator on {device} ran out of memory {total:,} times.")
    elif series.name == "whole_gpu":
        trend = assess(series.steps, series.values, slack=RULES["driver"].slack, final=True)
        if trend.state == "growing":
            subject = RULES["driver"].subject.format(device=device)
            rate = describe_rate("native", trend.per_step)
            draft.notes.append(f"{subject} grows by {rate}, but NVML cannot tell whose it is.")
