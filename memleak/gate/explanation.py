"""Says in plain words what a regression of tensor memory is: its module, its lines and its likely cause."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from memleak.gate.baselines import Entry
from memleak.gate.changes import bytes_in, changes_since, digest_of, levels_of
from memleak.model.breakdown import CATEGORY_METRICS, HOST_PEAK, Part
from memleak.model.results import Finding, Result
from memleak.model.site import Site
from memleak.model.units import format_bytes

_SUBJECTS = {
    "parameter_bytes": "Parameters",
    "gradient_bytes": "Gradients",
    "optimizer_bytes": "Optimizer state",
    "activation_bytes": "Activations",
    "other_bytes": "Tensors that outlive a step",
    "peak_bytes": "The peak",
    "step_peak_bytes": "The peak within a step",
    "setup_peak_bytes": "The peak during set-up",
    "resident_bytes": "Memory between steps",
    HOST_PEAK: "Tensors on the host",
}
_HELD_BETWEEN_STEPS = ("parameters", "optimizer")
_MOST_SITES, _NOTABLE_SHARE = 3, 0.1  # of the largest rise, for a line or a module to be named
_NEARLY = 0.02


def explained(finding: Finding, result: Result, entry: Entry) -> Finding:
    metric = finding.metric or ""
    parts = _risen_parts(metric, result, entry)
    sites = _sites(parts)
    finding = replace(finding, message=_sentence(metric, parts, result, entry), resource="tensor")
    finding = replace(finding, device="cpu") if metric == HOST_PEAK else finding
    return replace(finding, sites=sites, sites_show_change=bool(sites), hint=_hint(finding, result, entry))


def _risen_parts(metric: str, result: Result, entry: Entry) -> list[Part]:
    """Return those that have gained, each with its gain, the largest first."""
    source = "peak_bytes" if metric == "step_peak_bytes" else metric
    rise = result.metrics[metric] - entry.metrics[metric]
    before, level = entry.digest_for(source), levels_of(result).get(source)
    changes = changes_since(before, level) if level and before is not None else []
    if metric == "step_peak_bytes":
        changes = _within_a_step(changes, rise)
    risen = [part for part in changes if part.site.bytes > 0]
    # Levels from the warm-up know nothing of a later peak.
    return risen if 2 * sum(part.site.bytes for part in risen) >= rise else []


def _within_a_step(changes: Sequence[Part], rise: float) -> list[Part]:
    """Gradients last from step to step in some loops and not in others, which the size of the rise tells."""
    choices = (
        [part for part in changes if part.category not in (*_HELD_BETWEEN_STEPS, *also)]
        for also in ((), ("gradients",))
    )
    return min(choices, key=lambda parts: abs(sum(part.site.bytes for part in parts) - rise))


def _sites(parts: Sequence[Part]) -> list[Site]:
    sizes: Counter[Site] = Counter()
    for line in (part.site for part in parts if part.site.line):
        sizes[Site(line.file, line.line, 0, line.function, line.source)] += line.bytes
    least = _NOTABLE_SHARE * max(sizes.values(), default=0)
    return [replace(site, bytes=size) for site, size in sizes.most_common(_MOST_SITES) if size >= least]


def _module_of(parts: Sequence[Part]) -> str:
    """Return the innermost module that has all the notable ones."""
    paths = (
        part.module.split(".") for part in parts if part.site.bytes >= _NOTABLE_SHARE * parts[0].site.bytes
    )
    return ".".join(
        names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    )


def _of(module: str) -> str:
    is_numbered = module[:1] == "*" or module[:1].isdigit()  # as the children of a bare Sequential are
    return f" of {'layer ' * is_numbered}{module}" if module else ""


def _sentence(metric: str, parts: Sequence[Part], result: Result, entry: Entry) -> str:
    """Such as `Activations of blocks.* rose from 6 to 48 MiB.`"""
    subject, before, now = _SUBJECTS[metric], entry.metrics[metric], result.metrics[metric]
    module = _module_of(parts) if metric in CATEGORY_METRICS and metric != "other_bytes" else ""
    digests = (entry.levels[metric], digest_of(levels_of(result)[metric])) if module else ()
    while module:
        own = [bytes_in(digest, module) for digest in digests]
        if math.isclose(own[1] - own[0], now - before, rel_tol=_NEARLY):
            return f"{subject}{_of(module)} rose {_span(*own)}."
        module = module.rpartition(".")[0]
    if metric in (*CATEGORY_METRICS, HOST_PEAK) or not parts:
        return f"{subject} rose {_span(before, now)}."
    sizes: Counter[str] = Counter()
    for part in parts:
        sizes[part.category] += part.site.bytes
    category, size = sizes.most_common(1)[0]
    name = {"optimizer": "optimizer state", "other": "other tensors"}.get(category, category)
    module = _module_of([part for part in parts if part.category == category])
    return f"{subject} rose {_span(before, now)}, with {format_bytes(size)} more in {name}{_of(module)}."


def _span(before: float, now: float) -> str:
    low, high = format_bytes(before), format_bytes(now)
    if low == high:
        return f"by {format_bytes(now - before)} to {high}"
    return f"from {low.removesuffix(high[high.index(' ') :])} to {high}"


def _hint(finding: Finding, result: Result, entry: Entry) -> str | None:
    def has_doubled(metric: str) -> bool:
        before = entry.metrics.get(metric)
        return bool(before) and math.isclose(
            result.metrics.get(metric, 0), 2 * (before or 0), rel_tol=_NEARLY
        )

    if (
        entry.recomputes
        and result.recomputes is False
        and finding.metric in ("activation_bytes", "peak_bytes")
    ):
        return "The baseline used activation checkpointing, and this run does not."
    if finding.metric == "parameter_bytes" and has_doubled("parameter_bytes"):
        if has_doubled("activation_bytes") or has_doubled("gradient_bytes"):
            return "They have doubled, as with float32 in place of a 16-bit type, or twice the layers."
        return "That is as much as a second copy of the weights."
    if finding.metric == "gradient_bytes":
        return "More tensors get gradients. Look for a lost no_grad(), detach() or requires_grad_(False)."
    return None
