"""What the HTML page draws for a workload: series by step, and bars that compare its variants."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from memleak.model.results import Result, Series
from memleak.model.units import format_bytes, parse_size
from memleak.render.trends import faulty_series
from memleak.render.wording import metric_label, metric_value, printable, split_variant, title_of

# About one point for each pixel of a chart's width.
_MOST_POINTS = 1000
_SERIES_TITLES = {
    "tensor": "Tensor memory",
    "collected": "Tensor memory held by cycles",
    "reserved": "Reserved memory",
    "python": "Python objects",
    "native": "Native heap",
    "fd": "Open descriptors",
    "thread": "Threads",
    "process": "Child processes",
    "checkpoint": "Checkpoint size",
}
_COLOURS_WITH_FINDINGS = ("#e5484d", "#e8890c", "#c44fc9", "#a9744f")
_COLOURS_WITHOUT = ("#1f9d6b", "#3b82f6", "#12a5b8", "#8578e6")


@dataclass(frozen=True)
class Variant:
    """A result, as it is named and coloured in every picture of its workload."""

    result: Result
    label: str
    colour: str


@dataclass(frozen=True)
class Curve:
    label: str
    colour: str
    steps: list[int]
    values: list[int]
    baseline: float | None


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str  # of the axis; empty for counts
    scale: float  # bytes in that unit
    from_zero: bool
    curves: list[Curve]


@dataclass(frozen=True)
class Bar:
    label: str
    caption: str
    segments: list[tuple[str, float]]  # a CSS colour, and a width in percent
    limit: float | None = None  # in percent


@dataclass(frozen=True)
class BarChart:
    title: str
    bars: list[Bar]
    legend: list[tuple[str, str]]  # a CSS colour and its meaning


def variants_of(results: Sequence[Result]) -> list[Variant]:
    """Label and colour the results of one workload."""
    variants: list[Variant] = []
    one_name = len({result.name for result in results}) == 1
    for result in results:
        workload, variant = split_variant(result.name)
        if one_name and result.rank is not None:
            label = f"rank {result.rank}"
        else:
            label = title_of(result).removeprefix(f"{workload}:" if variant else "")
        colours = _COLOURS_WITH_FINDINGS if result.findings else _COLOURS_WITHOUT
        taken = sum(other.colour in colours for other in variants)
        variants.append(Variant(result, label, colours[taken % len(colours)]))
    return variants


def step_charts(variants: Sequence[Variant]) -> list[Chart]:
    """Chart each series that is at fault in some variant, then the judged device's tensor bytes."""
    at_fault = [(s.name, s.device) for variant in variants for s in faulty_series(variant.result)]
    judged = [(s.name, s.device) for variant in variants for s in variant.result.series[:1]]
    # Each rank has a device of its own, so the judged series share a chart whatever their device.
    groups: dict[tuple[str, str] | None, list[tuple[Variant, Series]]] = {}
    for key in dict.fromkeys([*at_fault, *judged]):
        for variant in variants:
            for index, series in enumerate(variant.result.series):
                if (series.name, series.device) == key and series.steps and series.values:
                    groups.setdefault(key if index else None, []).append((variant, series))
    faulty_keys = set(at_fault)
    return [
        _chart(members, any((series.name, series.device) in faulty_keys for _, series in members))
        for key, members in groups.items()
        if key is None or key in faulty_keys
    ]


def _chart(members: list[tuple[Variant, Series]], at_fault: bool) -> Chart:
    first = members[0][1]
    devices = ", ".join(dict.fromkeys(series.device for _, series in members))
    title = _SERIES_TITLES.get(first.name, first.name) + ("" if devices == "host" else f" on {devices}")
    highest = max(max(series.values) for _, series in members)
    unit = format_bytes(highest).split()[1] if first.unit == "bytes" else ""
    curves = [
        Curve(variant.label, variant.colour, *_thinned(series), _baseline_level(variant.result, series))
        for variant, series in members
    ]
    # An axis from zero would hide a small leak in a large model, and any other would dramatise noise.
    return Chart(printable(title), unit, parse_size(f"1{unit}"), not at_fault, curves)


def _thinned(series: Series) -> tuple[list[int], list[int]]:
    """Keep the ends, and the lowest and highest of each stretch, so that floors and spikes survive."""
    count = min(len(series.steps), len(series.values))
    kept: Sequence[int] = range(count)
    if count > _MOST_POINTS:
        length = math.ceil(count / (_MOST_POINTS // 2 - 1))
        stretches = [kept[start : start + length] for start in range(0, count, length)]
        extremes = (pick(part, key=series.values.__getitem__) for part in stretches for pick in (min, max))
        kept = sorted({0, count - 1, *extremes})
    return [series.steps[index] for index in kept], [series.values[index] for index in kept]


def _baseline_level(result: Result, series: Series) -> float | None:
    """Where the series would end if it held the baseline's resident bytes."""
    change = result.metrics.get("resident_bytes", math.nan) - result.baseline.get("resident_bytes", math.nan)
    return series.values[-1] - change if series is result.series[0] and math.isfinite(change) else None


def bar_charts(variants: Sequence[Variant]) -> list[BarChart]:
    """Compare each metric that broke a limit, and show what checkpoints hold."""
    broken = dict.fromkeys(f.metric for variant in variants for f in variant.result.findings if f.metric)
    charts = [*(_metric_bars(variants, metric) for metric in broken), _checkpoint_bars(variants)]
    return [chart for chart in charts if chart.bars]


def _metric_bars(variants: Sequence[Variant], metric: str) -> BarChart:
    rows: list[tuple[str, str, float, float | None]] = []
    for variant in variants:
        result = variant.result
        limit = next((finding.limit for finding in result.findings if finding.metric == metric), None)
        if metric in result.metrics:
            rows.append((variant.label, variant.colour, result.metrics[metric], limit))
        if metric in result.baseline:
            rows.append((f"{variant.label}, baseline", "var(--faint)", result.baseline[metric], None))
    full = max((n for row in rows for n in row[2:] if n is not None and math.isfinite(n)), default=0)
    bars = []
    for label, colour, value, limit in rows:
        caption = ", limit ".join(metric_value(metric, n) for n in (value, limit) if n is not None)
        mark = None if limit is None else _percent(limit, full)
        bars.append(Bar(label, caption, [(colour, _percent(value, full))], mark))
    title = metric_label(metric)
    return BarChart(title.capitalize() if metric.endswith("_bytes") else title, bars, [])


def _checkpoint_bars(variants: Sequence[Variant]) -> BarChart:
    legend = [("var(--used)", "used"), ("var(--wasted)", "wasted"), ("var(--faint)", "rest of the file")]
    rows = []
    for variant in variants:
        metrics = variant.result.metrics
        used, wasted = metrics.get("tensor_bytes", math.nan), metrics.get("wasted_bytes", math.nan)
        if math.isfinite(used + wasted):
            # A compressed file can be smaller than what it stores.
            rows.append((variant.label, used, wasted, max(0, metrics.get("file_bytes", 0) - used - wasted)))
    full = max((sum(row[1:]) for row in rows), default=0)
    bars = []
    for label, *sizes in rows:
        segments = [(colour, _percent(size, full)) for (colour, _), size in zip(legend, sizes, strict=True)]
        bars.append(Bar(label, f"{format_bytes(sizes[0])} used, {format_bytes(sizes[1])} wasted", segments))
    return BarChart("Checkpoint bytes", bars, legend)


def _percent(value: float, full: float) -> float:
    return round(min(max(100 * value / full, 0), 100), 2) if full > 0 and not math.isnan(value) else 0
