"""Compares metrics with their limits."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches

from memleak.model.results import BUILT_IN_METRICS, TENSOR_METRICS, Finding, Resource, Result, decide
from memleak.model.units import format_exact_bytes, format_metric
from memleak.system.errors import UsageError, suggest

_Metrics = Mapping[str, float]


def exactly(metric: str, value: float) -> str:
    return format_exact_bytes(value) if metric.endswith("_bytes") else format_metric(metric, value)


def limit_findings(metrics: _Metrics, limits: _Metrics, device: str | None) -> list[Finding]:
    """Return a finding for each metric above its limit, and for each that is NaN."""
    findings = []
    for metric, value in metrics.items():
        limit = limits.get(metric)
        if math.isnan(value):
            message = f"{metric} is NaN."
        elif limit is not None and value > limit:
            message = f"{metric} is {exactly(metric, value)}, above its limit of {exactly(metric, limit)}."
        else:
            continue
        resource: Resource | None = "tensor" if metric in TENSOR_METRICS else None
        findings.append(Finding("limit", message, resource, device, metric=metric, value=value, limit=limit))
    return findings


def require_measured(results: Sequence[Result], limited: Iterable[str]) -> list[Result]:
    """A limit on a metric that none of the results has was never checked, so none of them passes."""
    measured = {metric for result in results for metric in result.metrics}
    missing = next((metric for metric in limited if metric not in measured), None)
    if missing is None or any(result.verdict in ("error", "inconclusive") for result in results):
        return list(results)
    reason = f"There is a limit on {missing!r}, but no such metric was measured."
    is_typo = missing not in BUILT_IN_METRICS
    if is_typo:
        reason += f" {suggest(missing, [*measured, *BUILT_IN_METRICS])}"
    return [
        r if r.verdict == "skipped" else replace(decide(r, doubt=reason), bad_input=is_typo) for r in results
    ]


def refuse_typos(limited: Iterable[str]) -> None:
    """Any name may be a recorded metric, but a near miss of a built-in one is not worth a whole run."""
    for metric in limited:
        if metric not in BUILT_IN_METRICS and get_close_matches(metric, BUILT_IN_METRICS, cutoff=0.88):
            raise UsageError(f"Unknown metric {metric!r}. {suggest(metric, BUILT_IN_METRICS)}")
