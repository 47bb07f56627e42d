"""Puts suspects and evidence into words: findings, notes, and reasons why there is no verdict."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from memleak.analysis.growth import FRAGMENTATION_HINT, RULES, Suspect, describe_rate, tolerated_rate
from memleak.analysis.trend import assess
from memleak.artifacts.checkpoint.inspection import inspect_folder
from memleak.diagnosis.evidence import Evidence
from memleak.model.results import Finding, Result, Series, Verdict
from memleak.model.units import format_bytes
from memleak.settings import Settings

_MAX_CHECKPOINT_FINDINGS = 10
_HINTS = {
    "checkpoint": "Each save holds more than the last. `memleak inspect` shows a checkpoint's bytes by key.",
    "driver": "Look at what allocates without torch: NCCL communicators, extensions, paged optimizers.",
    "pinned": "Pinned tensors are kept, such as batches from a DataLoader with pin_memory=True.",
    "stranded": FRAGMENTATION_HINT,
    "inactive_split": FRAGMENTATION_HINT,
}


@dataclass
class Case:
    """All that is known about one suspect."""

    suspect: Suspect
    evidence: Evidence
    room: int | None  # bytes left where it grows
    steps_run: int  # warm-up included

    @property
    def per_step(self) -> float:
        """The rate that is held against the workload."""
        suspect, evidence = self.suspect, self.evidence
        if evidence.ignored_sites or (suspect.is_rate_rough and evidence.per_step):
            return evidence.per_step
        return suspect.trend.per_step

    def excuse(self, tolerate: Mapping[str, float]) -> str | None:
        """Say why this growth is accepted, if it is."""
        suspect, evidence = self.suspect, self.evidence
        rule, tolerated = suspect.rule, tolerated_rate(suspect, tolerate)
        if evidence.ignored_sites and evidence.per_step <= max(rule.allowance, tolerated):
            is_all_seen = (
                suspect.name == "tensor" or evidence.ignored_per_step >= 0.25 * suspect.trend.per_step
            )
            return self.ignored_note() if is_all_seen else None
        if suspect.is_rate_rough and 0 < evidence.per_step <= tolerated:
            return (
                f"{suspect.subject} grows by {describe_rate(rule.resource, self.per_step)}, "
                "which is tolerated."
            )
        return None

    def ignored_note(self) -> str:
        places = ", ".join(f"{site.file}:{site.line}" for site in self.evidence.ignored_sites[:3])
        rate = describe_rate(self.suspect.rule.resource, self.evidence.ignored_per_step)
        return f"{self.suspect.subject} grows by {rate} at an ignored site: {places}."

    @property
    def steps_until_bound(self) -> int | None:
        """How much longer the growth lasts, where a container ends it before memory does."""
        bound = self.evidence.bound
        if bound is None or not bound.items:
            return None
        steps = round((bound.capacity - bound.items) * self.steps_run / bound.items)
        return steps if self.room is None or steps * self.per_step < self.room else None

    def describe_bound(self) -> str:
        bound = self.evidence.bound
        assert bound is not None
        steps = round(bound.capacity * self.steps_run / max(1, bound.items))
        return (
            f"The growth is bounded: {bound.container} stops at {bound.capacity:,} items, "
            f"after about {steps:,} steps and {format_bytes(steps * self.per_step)}."
        )

    def finding(self, rounded_per_step: float | None) -> Finding:
        suspect, evidence, rule = self.suspect, self.evidence, self.suspect.rule
        resource = evidence.resource or rule.resource
        per_step = round(self.per_step, 4)
        per_step = int(per_step) if float(per_step).is_integer() else per_step
        rate = describe_rate(resource, per_step)
        subject = {
            "graph": "The autograd graph",
            "python": RULES["python"].subject,
            "native": RULES["native"].subject,
        }.get(evidence.resource or "", suspect.subject)
        if rule.kind == "cycle":
            message = f"Tensors on {suspect.device} are freed only by the cycle collector, {rate}."
        else:
            message = f"{subject} grows by {rate}{', ever more slowly' * suspect.trend.is_slowing}."
        if rounded_per_step and round(rounded_per_step) > round(per_step):
            message += f" With the allocator's rounding that is {describe_rate(resource, rounded_per_step)}."
        if evidence.bound:
            message += f" {self.describe_bound()} That does not fit."
        pace = rounded_per_step or per_step
        runs_out = (
            self.room is not None and rule.kind == "growth" and pace > 0 and not suspect.trend.is_slowing
        )
        return Finding(
            kind=rule.kind,
            message=message,
            resource=resource,
            device=None if suspect.name == "checkpoint" else suspect.device,
            per_step=per_step,
            sites=evidence.sites,
            retainers=evidence.retainers,
            hint=evidence.hint or _HINTS.get(suspect.name),
            steps_until_full=int((self.room or 0) / pace) if runs_out else None,
        )


@dataclass
class Judgement:
    """A result in the making."""

    metrics: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        return "fail" if self.findings else "inconclusive" if self.doubts else "pass"

    def result(self, name: str, **fields: object) -> Result:
        verdict = self.verdict
        result = Result(
            name=name,
            verdict=verdict,
            ok=verdict == "pass",
            metrics=self.metrics,
            findings=self.findings,
            notes=self.notes + self.doubts * (verdict == "fail"),
            reason=" ".join(self.doubts) if verdict == "inconclusive" else None,
        )
        return dataclasses.replace(result, **fields)  # type: ignore[arg-type]

    def add_checkpoints(self, folder: Path, settings: Settings) -> int:
        """Inspect what was saved in `folder`, and return how many checkpoints there are."""
        results = inspect_folder(folder, settings)
        bloated = []
        for result in results:
            name = Path(result.name).relative_to(folder) if Path(result.name) != folder else folder.name
            if result.verdict == "error":
                self.doubts.append(f"A checkpoint could not be inspected: {result.reason}")
            for metric, value in result.metrics.items():
                self.metrics[metric] = self.metrics.get(metric, 0) + value
            for finding in result.findings:  # the folder is temporary, so its path would be of no use
                hint = finding.hint and finding.hint.replace(result.name, str(name))
                bloated.append(dataclasses.replace(finding, message=f"{name}: {finding.message}", hint=hint))
            self.notes += [f"{name}: {note}" for note in result.notes if result is results[-1]]
        self.findings += bloated[:_MAX_CHECKPOINT_FINDINGS]
        if len(bloated) > _MAX_CHECKPOINT_FINDINGS:
            self.notes.append(f"{len(bloated) - _MAX_CHECKPOINT_FINDINGS:,} more checkpoints are bloated.")
        return len(results)

    def add_gpu_symptoms(self, all_series: Sequence[Series]) -> None:
        """Judge the GPU counters that are no matter of steady growth."""
        for series in all_series:
            rises = [
                step for step, (a, b) in zip(series.steps[1:], pairwise(series.values), strict=True) if b > a
            ]
            is_explained = any(f.device == series.device and f.kind != "limit" for f in self.findings)
            total = series.values[-1] - series.values[0] if series.values else 0
            if (
                series.name == "retries"
                and len(rises) >= 3
                and rises[-1] > series.steps[-1] / 2
                and not is_explained
            ):
                message = (
                    f"The allocator on {series.device} had to flush its cache and retry {total:,} times."
                )
                self.findings.append(
                    Finding("fragmentation", message, "tensor", series.device, hint=FRAGMENTATION_HINT)
                )
            elif series.name == "ooms" and rises:
                self.notes.append(f"The allocator on {series.device} ran out of memory {total:,} times.")
            elif series.name == "whole_gpu":
                trend = assess(series.steps, series.values, slack=RULES["driver"].slack, final=True)
                if trend.state == "growing":
                    self.notes.append(
                        f"Memory on {series.device} outside torch's allocator grows by "
                        f"{describe_rate('native', trend.per_step)}, but NVML cannot tell whose it is."
                    )
