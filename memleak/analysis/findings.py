"""Puts a case of growth into words."""

import math
from dataclasses import replace
from typing import Any

from memleak.analysis.cases import Case
from memleak.analysis.growth import describe_rate
from memleak.analysis.trend import Trend
from memleak.capture import kinds
from memleak.model.results import COUNTED_RESOURCES, Finding
from memleak.model.units import format_bytes

_DIAGNOSED_SUBJECTS = {
    "graph": "The autograd graph",
    "python": kinds.PYTHON.subject,
    "native": kinds.NATIVE.subject,
}
_NOT_PLAIN = "Objects such as functions, hooks or exceptions accumulate."
_GRAPH_OUTWEIGHS = 16  # times the kept tensors, as when backward has freed all but the nodes


def finding_of(case: Case, rounded_per_step: float | None) -> Finding:
    """`rounded_per_step` is the rate in a GPU's blocks."""
    suspect, holders, trend, kind = case.suspect, case.holders, case.suspect.trend, case.suspect.kind
    graph = suspect.heap_per_step if holders.graph_nodes else 0
    if graph > _GRAPH_OUTWEIGHS * case.per_step:
        return _graph_finding(case, round(case.per_step + graph))
    resource, per_step = case.resource, round(case.per_step, 4)
    per_step = int(per_step) if float(per_step).is_integer() else per_step
    rate, subject = describe_rate(resource, per_step), _DIAGNOSED_SUBJECTS.get(case.evidence.resource or "")
    message = f"{subject or suspect.subject} grows by {rate}{_shape(trend, resource)}."
    if kind.finding == "cycle":
        message = f"Tensors on {suspect.device} are freed only by the cycle collector, {rate}."
    if rounded_per_step and round(rounded_per_step) > round(per_step):
        message += f" With the allocator's rounding that is {describe_rate(resource, rounded_per_step)}."
    if graph:
        message += f" Their autograd graphs take another {format_bytes(graph)} a step on the host."
    if trend.ended_at:
        message += f" It grew until step {trend.ended_at:,}. A longer phase would need more."
    if holders.bound or holders.buffer:
        message += f" {case.describe_bound() if holders.bound else case.describe_buffer()} That does not fit."
    hint = _NOT_PLAIN if suspect.is_plain is False else kind.hint
    if kind.finding == "fragmentation":
        hint = kinds.fragmentation_hint(case.status.expandable_setting)
    room = case.room if kind.finding == "growth" else None
    pace = (rounded_per_step or per_step) + (suspect.heap_per_step if suspect.device == "cpu" else 0)
    return Finding(
        kind.finding,
        message,
        resource,
        None if kind is kinds.CHECKPOINT else suspect.device,
        per_step,
        case.lines.sites,
        holders.retainers,
        holders.hint or hint,
        _steps_until_full(room, pace, trend),
        period=trend.period,
        **_moments(case),
    )


def _graph_finding(case: Case, per_step: int) -> Finding:
    evidence, sites = case.evidence, case.evidence.lines.sites
    if kept := evidence.kept_at:
        others = (site for site in sites if (site.file, site.line) != (kept.file, kept.line))
        sites = [replace(kept, bytes=per_step * (case.steps + case.settings.warmup)), *others]
    rate, own = describe_rate("graph", per_step), format_bytes(case.per_step)
    message = f"The autograd graph grows by {rate}. The kept tensors themselves are only {own} of that."
    finding = Finding(
        "growth", message, "graph", "host", per_step, sites, evidence.holders.retainers, evidence.holders.hint
    )
    finding = replace(finding, retainers_step=_moments(case)["retainers_step"])
    trend, room = case.suspect.trend, case.status.room.free.get("host")
    return replace(finding, steps_until_full=_steps_until_full(room, per_step, trend), period=trend.period)


def _moments(case: Case) -> dict[str, Any]:
    """Say when the evidence was gathered, where that is not about the whole run."""
    evidence = case.evidence
    is_part = evidence.lines.sites and 0 < evidence.lines.traced_steps < case.steps
    is_early = evidence.holders.is_named and 0 < evidence.holders.named_at < 0.9 * case.steps
    return {
        "sites_steps": evidence.lines.traced_steps if is_part else None,
        "retainers_step": evidence.holders.named_at if is_early else None,
    }


def _shape(trend: Trend, resource: str | None) -> str:
    if trend.is_slowing or trend.acceleration:
        return ", ever more slowly" if trend.is_slowing else " by now, and accelerating"
    if trend.period and resource not in COUNTED_RESOURCES:
        return f": {format_bytes(trend.per_step * trend.period)} every {trend.period:,} steps"
    return ""


def _steps_until_full(room: int | None, pace: float, trend: Trend) -> int | None:
    if room is None or pace <= 0 or trend.is_slowing:
        return None
    return int(2 * room / (pace + math.sqrt(pace**2 + 2 * trend.acceleration * room)))
