"""What a change did to a peak: two breakdowns compared in a form that survives moved lines."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import takewhile
from os.path import basename

from memleak.model.breakdown import Breakdown, Part
from memleak.model.results import Finding, Result
from memleak.model.site import Site
from memleak.model.units import format_bytes

Digest = Mapping[str, int]
_SEPARATOR = " | "
_LEAST_SHARE = 0.001  # of the peak. Smaller parts would only make a baseline long
_MOST_SITES = 20
_HELD_BETWEEN_STEPS = ("parameters", "optimizer")


def _key(part: Part) -> str:
    """A line goes by its text and function. Neither its number nor its folder is the same everywhere."""
    site = part.site
    return _SEPARATOR.join([part.category, part.module, basename(site.file), site.function, site.source])


def _place(key: str) -> list[str]:
    """Return a key's category, module, file and function."""
    return key.split(_SEPARATOR)[:4]


def digest_of(breakdown: Breakdown | None) -> dict[str, int]:
    """Return what a baseline keeps of a peak: a row of text and bytes for each notable part."""
    if breakdown is None or breakdown.moment == "after-out-of-memory":  # which has no lines
        return {}
    sizes: Counter[str] = Counter()
    for part in breakdown.parts:
        sizes[_key(part)] += part.site.bytes
    return {key: size for key, size in sizes.items() if size >= _LEAST_SHARE * breakdown.bytes}


def changes_since(before: Digest, breakdown: Breakdown) -> list[Part]:
    """Return today's parts that have changed, each with the change as its bytes, the largest rise first."""
    parts = {_key(part): part for part in reversed(breakdown.parts)}
    now: Counter[str] = Counter()
    for part in breakdown.parts:
        now[_key(part)] += part.site.bytes
    gone = {key: size for key, size in before.items() if key not in now}
    changes = {key: size - before[key] for key, size in now.items() if key in before}
    least = _LEAST_SHARE * sum(before.values())
    for key in (key for key, size in now.most_common() if key not in before and size > least):
        changes[key] = now[key] - gone.pop(_former_self(key, now[key], gone), 0)
    found = [replace(parts[key], site=replace(parts[key].site, bytes=n)) for key, n in changes.items() if n]
    return sorted(found, key=lambda part: -part.site.bytes)


def _former_self(key: str, size: int, gone: Digest) -> str:
    """Return the part that this one was before its line was edited or its module renamed, if any."""
    category, _, *function = place = _place(key)
    source = key.removeprefix(_SEPARATOR.join(place))
    kin = [old for old in gone if _place(old)[:1] == [category]]
    neighbours = {old.removeprefix(_SEPARATOR.join(place)): old for old in kin if _place(old) == place}
    edited = [neighbours[text] for text in get_close_matches(source, neighbours, n=1)]
    moved = [
        old for old in kin if gone[old] == size and (old.endswith(source) or _place(old)[2:] == function)
    ]
    return next(iter(moved + edited), "")


def _sites(changes: Sequence[Part]) -> list[Site]:
    sizes: Counter[Site] = Counter()
    for line in (part.site for part in changes if part.site.line):
        sizes[Site(line.file, line.line, 0, line.function, line.source)] += line.bytes
    return [replace(site, bytes=size) for site, size in sizes.most_common(_MOST_SITES) if size > 0]


def _headline(metric: str, rise: float, changes: Sequence[Part], site: Site) -> str:
    """Such as `peak +96 MiB: activations of blocks.*.mlp, model.py:41`."""
    own = [p for p in changes if (p.site.file, p.site.line) == (site.file, site.line) and p.site.bytes > 0]
    category = own[0].category
    paths = [part.module.split(".") for part in own if part.category == category]
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    module = ".".join(names[0] for names in shared)
    is_numbered = module[:1] == "*" or module[:1].isdigit()  # as the children of a bare Sequential are
    what = " of ".join(filter(None, [category, f"layer {module}" if is_numbered else module]))
    label = metric.removesuffix("_bytes").replace("_", " ")
    offset = f", less {format_bytes(site.bytes - rise)} elsewhere" if site.bytes > rise else ""
    share = "" if abs(site.bytes - rise) <= 0.05 * rise else f" (+{format_bytes(site.bytes)}{offset})"
    return f"{label} +{format_bytes(rise)}: {what}, {site.file}:{site.line}{share}"


def _within_a_step(changes: Sequence[Part], result: Result) -> list[Part]:
    """Gradients last from step to step in some loops and not in others, which the size of the rise tells."""
    rise = result.metrics.get("step_peak_bytes", 0) - result.baseline.get("step_peak_bytes", 0)
    choices = (
        [part for part in changes if part.category not in (*_HELD_BETWEEN_STEPS, *also)]
        for also in ((), ("gradients",))
    )
    return min(choices, key=lambda parts: abs(sum(part.site.bytes for part in parts) - rise))


def explain_regressions(result: Result, before: Digest) -> Result:
    """Give each regression of a peak the lines that changed. Without both breakdowns it is left as it is."""
    if not before or not result.breakdown or not digest_of(result.breakdown):
        return result
    changes = changes_since(before, result.breakdown)
    by_metric = {"setup_peak_bytes": changes}
    if result.breakdown.moment == "peak":
        by_metric = {"peak_bytes": changes, "step_peak_bytes": _within_a_step(changes, result)}
        # Warm-up steps count as set-up, so as a rule its peak is the same moment of an earlier step.
        if all(m.get("setup_peak_bytes") == m.get("peak_bytes") for m in (result.metrics, result.baseline)):
            by_metric["setup_peak_bytes"] = changes

    def explained(finding: Finding) -> Finding:
        metric = finding.metric or ""
        sites = _sites(by_metric.get(metric, [])) if finding.kind == "regression" else []
        if not sites:
            return finding
        headline = _headline(
            metric, result.metrics[metric] - result.baseline[metric], by_metric[metric], sites[0]
        )
        return replace(finding, message=f"{finding.message}\n{headline}", sites=sites, sites_show_change=True)

    return replace(result, findings=[explained(finding) for finding in result.findings])
