"""The state of a run when measuring stops, and the judgement that follows from it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from memleak.analysis.limits import limit_findings
from memleak.analysis.trend import MIN_STEPS, assess
from memleak.model.results import Series
from memleak.runner.findings import Case, Judgement
from memleak.runner.sampler import Track
from memleak.settings import Settings


@dataclass
class Conclusion:
    device: str
    steps: int
    series: list[Series]
    metrics: dict[str, float]
    cause: str | None  # why it stopped, unless the evidence or --steps decided
    was_cut_short: bool = False  # by memleak, not by the workload
    checkpoints: Judgement = field(default_factory=Judgement)

    def inspect_checkpoints(self, folder: Path, settings: Settings) -> None:
        self.checkpoints.add_checkpoints(folder, settings)


def judge(
    conclusion: Conclusion,
    cases: Sequence[Case],
    notes: Sequence[str],
    tracks: Sequence[Track],
    settings: Settings,
) -> Judgement:
    judgement = copy.deepcopy(conclusion.checkpoints)
    judgement.metrics = conclusion.metrics | judgement.metrics
    judgement.notes += notes
    bloat, judgement.findings = judgement.findings, []
    for case in cases:
        if case.suspect.is_growing:
            _add_case(judgement, case, conclusion, settings)
    judgement.add_gpu_symptoms(conclusion.series)
    judgement.findings += [*limit_findings(judgement.metrics, settings.limits, conclusion.device), *bloat]
    doubted = [case.suspect for case in cases if not case.suspect.is_growing]
    if doubted and conclusion.steps >= MIN_STEPS and not judgement.findings:
        judgement.doubts += [f"{suspect.subject} {suspect.trend.doubt}." for suspect in doubted]
        judgement.doubts.append(_how_to_run(4 * conclusion.steps, conclusion, settings))
    _add_blind_spots(judgement, conclusion, tracks)

    steps = conclusion.steps
    if settings.steps is not None and steps < settings.steps:
        judgement.doubts.append(f"Only {steps:,} of the {settings.steps:,} steps ran.")
    elif steps < MIN_STEPS and not judgement.findings:
        judgement.doubts.append(
            f"A pass needs at least {MIN_STEPS} measured steps, and this run had {steps}."
        )
        judgement.doubts.append(_how_to_run(MIN_STEPS, conclusion, settings))
    if conclusion.cause and (judgement.doubts or (judgement.findings and conclusion.was_cut_short)):
        ended = f"The run ended after {steps:,} steps because {conclusion.cause}."
        (judgement.doubts if judgement.verdict == "inconclusive" else judgement.notes).insert(0, ended)
    judgement.doubts = list(dict.fromkeys(judgement.doubts))
    return judgement


def _add_case(judgement: Judgement, case: Case, conclusion: Conclusion, settings: Settings) -> None:
    suspect, evidence = case.suspect, case.evidence
    if excuse := case.excuse(settings.tolerate):
        judgement.notes.append(excuse)
    elif (remaining := case.steps_until_bound) is not None:
        judgement.doubts.append(f"{suspect.subject} is still growing. {case.describe_bound()}")
        judgement.doubts.append(_how_to_run(2 * (case.steps_run + remaining), conclusion, settings))
    else:
        judgement.findings.append(case.finding(_rounded_rate(case, conclusion.series)))
        if evidence.ignored_sites:
            judgement.notes.append(case.ignored_note())
    if evidence.failure:
        judgement.notes.append(f"The diagnosis is incomplete, because it met {evidence.failure}")


def _how_to_run(steps: int, conclusion: Conclusion, settings: Settings) -> str:
    if conclusion.cause and "time limit" in conclusion.cause:
        seconds = settings.max_time * (steps + settings.warmup) / max(1, conclusion.steps + settings.warmup)
        return f"To settle it, allow {steps:,} steps with --max-time {1.2 * seconds + 1:.0f}."
    return f"To settle it, run {steps:,} steps or more."


def _rounded_rate(case: Case, all_series: Sequence[Series]) -> float | None:
    """A GPU's blocks are multiples of 512 bytes, so small tensors cost more than their size."""
    if case.suspect.name != "tensor" or case.evidence.ignored_sites:
        return None
    allocated = (one for one in all_series if (one.name, one.device) == ("allocated", case.suspect.device))
    trends = (assess(one.steps, one.values, final=True) for one in allocated)
    return next((trend.per_step for trend in trends if trend.state == "growing"), None)


def _add_blind_spots(judgement: Judgement, conclusion: Conclusion, tracks: Sequence[Track]) -> None:
    for track in tracks:
        probe = track.probe
        if probe.device == conclusion.device or probe.name != "cuda" or track.was_used:
            judgement.doubts += filter(None, [track.blind_spot()])
            judgement.notes += filter(None, [probe.caveat])
        elif conclusion.device == "cpu":
            judgement.notes.append(f"The workload never used {probe.device}, so it was judged on the CPU.")
    native = next((one for one in conclusion.series if one.name == "native"), None)
    if native is None and conclusion.steps:
        judgement.notes.append("The native heap was not measured: that needs glibc's malloc, 2.33 or later.")
