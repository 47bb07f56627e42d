"""Puts a case of growth into words."""

import math
from dataclasses import replace
from typing import Any

from memleak.analysis.cases import Case
from memleak.analysis.growth import FRAGMENTATION_HINT, HEAPS, RULES, describe_rate
from memleak.analysis.trend import Trend
from memleak.model.results import COUNTED_RESOURCES, Finding
from memleak.model.units import format_bytes

_DIAGNOSED_SUBJECTS = {"graph": "The autograd graph"} | {name: RULES[name].subject for name in HEAPS}
_HINTS = {
    "checkpoint": "Each save holds more than the last. `memleak inspect` shows a checkpoint's bytes by key.",
    "copied": "A forked child copies each page that it writes to, and in Python reading an object writes its "
    "reference count. Keep the dataset in tensors, NumPy or Arrow arrays, not in a list or dict of objects.",
    "driver": "Look at what allocates without torch: NCCL communicators, extensions, paged optimizers.",
    "managed": "bitsandbytes never frees the state of a paged optimizer, so make the optimizer once.",
    "pinned": "Pinned tensors are kept, such as batches from a DataLoader with pin_memory=True.",
    "private_pool": "Each CUDA graph that is kept has a pool. Capture once, pad inputs to fewer shapes, or "
    "share a pool with torch.cuda.graph_pool_handle().",
    "stranded": FRAGMENTATION_HINT,
    "inactive_split": FRAGMENTATION_HINT,
}
_NOT_PLAIN = "Objects such as functions, hooks or exceptions pile up."


def finding_of(case: Case, rounded_per_step: float | None) -> Finding:
    """`rounded_per_step` is the rate in a GPU's blocks."""
    suspect, evidence, trend = case.suspect, case.evidence, case.suspect.trend
    graph = suspect.heap_per_step if evidence.graph_nodes else 0
    if graph > 16 * case.per_step:  # backward has freed the saved tensors, and left the nodes
        return _graph_finding(case, round(case.per_step + graph))
    resource, per_step = evidence.resource or suspect.rule.resource, round(case.per_step, 4)
    per_step = int(per_step) if float(per_step).is_integer() else per_step
    rate, subject = describe_rate(resource, per_step), _DIAGNOSED_SUBJECTS.get(evidence.resource or "")
    message = f"{subject or suspect.subject} grows by {rate}{_shape(trend, resource)}."
    if suspect.rule.kind == "cycle":
        message = f"Tensors on {suspect.device} are freed only by the cycle collector, {rate}."
    if rounded_per_step and round(rounded_per_step) > round(per_step):
        message += f" With the allocator's rounding that is {describe_rate(resource, rounded_per_step)}."
    if graph:
        message += f" Their autograd graphs take another {format_bytes(graph)} a step on the host."
    if evidence.bound:
        message += f" {case.describe_bound()} That does not fit."
    room = case.room if suspect.rule.kind == "growth" else None
    pace = (rounded_per_step or per_step) + (suspect.heap_per_step if suspect.device == "cpu" else 0)
    return Finding(
        suspect.rule.kind,
        message,
        resource,
        None if suspect.name == "checkpoint" else suspect.device,
        per_step,
        evidence.sites,
        evidence.retainers,
        evidence.hint or (_NOT_PLAIN if suspect.is_plain is False else _HINTS.get(suspect.name)),
        _steps_until_full(room, pace, trend),
        period=trend.period,
        **_moments(case),
    )


def _graph_finding(case: Case, per_step: int) -> Finding:
    evidence, sites = case.evidence, case.evidence.sites
    if kept := evidence.kept_at:
        others = (site for site in sites if (site.file, site.line) != (kept.file, kept.line))
        sites = [replace(kept, bytes=per_step * (case.steps + case.settings.warmup)), *others]
    rate, own = describe_rate("graph", per_step), format_bytes(case.per_step)
    message = f"The autograd graph grows by {rate}. The kept tensors themselves are only {own} of that."
    finding = Finding("growth", message, "graph", "host", per_step, sites, evidence.retainers, evidence.hint)
    finding = replace(finding, retainers_step=_moments(case)["retainers_step"])
    trend, room = case.suspect.trend, case.status.room.get("host")
    return replace(finding, steps_until_full=_steps_until_full(room, per_step, trend), period=trend.period)


def _moments(case: Case) -> dict[str, Any]:
    """Say when the evidence was gathered, where that is not about the whole run."""
    evidence = case.evidence
    is_part = evidence.sites and 0 < evidence.traced_steps < case.steps
    is_early = evidence.is_named and 0 < evidence.named_at < 0.9 * case.steps
    return {
        "sites_steps": evidence.traced_steps if is_part else None,
        "retainers_step": evidence.named_at if is_early else None,
    }


def _shape(trend: Trend, resource: str) -> str:
    if trend.is_slowing or trend.acceleration:
        return ", ever more slowly" if trend.is_slowing else " by now, and ever faster"
    if trend.period and resource not in COUNTED_RESOURCES:
        return f": {format_bytes(trend.per_step * trend.period)} every {trend.period:,} steps"
    return ""


def _steps_until_full(room: int | None, pace: float, trend: Trend) -> int | None:
    if room is None or pace <= 0 or trend.is_slowing:
        return None
    return int(2 * room / (pace + math.sqrt(pace**2 + 2 * trend.acceleration * room)))
