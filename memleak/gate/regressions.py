"""Turns the metrics that have risen into one finding for each cause."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from memleak.analysis.limits import exactly
from memleak.gate.baselines import Entry, compared_metrics
from memleak.gate.explanation import explained
from memleak.model.breakdown import CATEGORY_METRICS, HOST_PEAK
from memleak.model.results import RETAINED, TENSOR_METRICS, Finding, Result
from memleak.settings import DEFAULT_TOLERANCE, Tolerance

_TOTALS = ("peak_bytes", "step_peak_bytes", "resident_bytes", "setup_peak_bytes", RETAINED)
_OF_FILES = ("file_bytes", "tensor_bytes", "wasted_bytes")
_CAUSES_FIRST = (*CATEGORY_METRICS, *_TOTALS, HOST_PEAK, *_OF_FILES)
# What grows in proportion with a metric, as gradients do with parameters.
_SCALES = {
    "parameter_bytes": _CAUSES_FIRST,
    "gradient_bytes": ("optimizer_bytes", "activation_bytes", *_TOTALS, *_OF_FILES),
    "optimizer_bytes": (*_TOTALS, *_OF_FILES),
    "activation_bytes": ("other_bytes", HOST_PEAK, *_TOTALS),
    "file_bytes": _OF_FILES,
}
_HOST_BYTES = 2**20  # checkpointing alone keeps 5 KiB of random state there for each layer
_LEEWAY = 1.25  # times what a cause accounts for


@dataclass(frozen=True)
class Change:
    """One metric in the baseline and now."""

    metric: str
    before: float
    now: float
    margin: float

    @property
    def rise(self) -> float:
        return self.now - self.before

    @property
    def share(self) -> float:
        return self.rise / abs(self.before) if self.before else math.inf if self.rise else 0

    @property
    def has_risen(self) -> bool:
        return self.now > self.before + self.margin

    @property
    def has_fallen(self) -> bool:
        return self.now < self.before - self.margin

    def __str__(self) -> str:
        span = f"from {exactly(self.metric, self.before)} to {exactly(self.metric, self.now)}"
        share = f" ({self.share:+.1%})" if self.before else ""
        return f"{self.metric} {'rose' if self.rise > 0 else 'fell'} {span}{share}"


def _margin(metric: str, before: float, tolerances: Mapping[str, Tolerance]) -> float:
    default = tolerances.get("default", DEFAULT_TOLERANCE)
    if metric == HOST_PEAK:
        default = replace(default, absolute=max(default.absolute, _HOST_BYTES))
    # An allowance of some KiB would hide any change in an error rate.
    tolerance = tolerances.get(metric, default if metric.endswith("_bytes") else replace(default, absolute=0))
    return max(tolerance.relative * abs(before), tolerance.absolute)


def changes_of(result: Result, entry: Entry, tolerances: Mapping[str, Tolerance]) -> list[Change]:
    """Return one for each metric that both have, with causes before their effects."""
    now = compared_metrics(result)
    names = (name for name in dict.fromkeys([*_CAUSES_FIRST, *now]) if name in now and name in entry.metrics)
    return [
        Change(name, entry.metrics[name], now[name], _margin(name, entry.metrics[name], tolerances))
        for name in names
    ]


def findings_of(changes: Sequence[Change], result: Result, entry: Entry) -> list[Finding]:
    by_metric, effects = {one.metric: one for one in changes}, dict[Change, list[Change]]()
    for change in (one for one in changes if one.has_risen):
        if cause := next((one for one in effects if _accounts_for(one, change, by_metric)), None):
            effects[cause].append(change)
        else:
            effects[change] = []
    findings = []
    for cause, moved in effects.items():
        finding = Finding(
            "regression", f"{cause}.", device=result.device, metric=cause.metric, value=cause.now
        )
        finding = replace(
            finding, limit=cause.before + cause.margin, moved_with=[one.metric for one in moved]
        )
        findings.append(explained(finding, result, entry) if cause.metric in TENSOR_METRICS else finding)
    return _merged_by_line(findings, by_metric)


def _merged_by_line(findings: Sequence[Finding], changes: Mapping[str, Change]) -> list[Finding]:
    """Findings that start with the same line have one cause. The largest rise stands for them."""
    groups: dict[object, list[Finding]] = {}
    for one in findings:
        groups.setdefault((one.sites[0].file, one.sites[0].line) if one.sites else one.metric, []).append(one)
    merged = []
    for group in groups.values():
        main, *others = sorted(group, key=lambda one: -changes[one.metric or ""].rise)
        moved = [name for one in others for name in (one.metric or "", *one.moved_with)]
        hint = next(filter(None, (one.hint for one in (main, *others))), None)
        merged.append(replace(main, moved_with=[*main.moved_with, *moved], hint=hint))
    return merged


def _accounts_for(cause: Change, effect: Change, changes: Mapping[str, Change]) -> bool:
    gradients = changes.get("gradient_bytes")
    # A second copy of the weights, unlike a wider model, leaves a training step as it was.
    is_idle = cause.metric == "parameter_bytes" and gradients and gradients.now and not gradients.has_risen
    scaled = (*_TOTALS, *_OF_FILES) if is_idle else _SCALES.get(cause.metric, ())
    if effect.metric in scaled and effect.share <= _LEEWAY * cause.share:
        return True
    if effect.metric not in _TOTALS:
        return False
    parts = [one for name, one in changes.items() if name in CATEGORY_METRICS]
    known = parts if cause.metric in CATEGORY_METRICS else [cause] * (cause.metric in _TOTALS)
    return effect.rise <= _LEEWAY * sum(max(0, one.rise) for one in known) + effect.margin * bool(known)
