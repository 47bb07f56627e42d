"""The bars that compare a workload's variants, or the runs of `fit`. Lengths are in percent."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from memleak.model.results import Result
from memleak.model.units import format_bytes, format_exact_bytes
from memleak.render.charts import Variant
from memleak.render.grids import card_bytes
from memleak.render.remedies import changes_of
from memleak.render.wording import metric_label, metric_value
from memleak.system.text import printable

# A run that broke off for lack of memory has no size, and is drawn this much longer than all else.
_OVERFLOW = 1.12
_RAN_OUT = "out of memory"
_FITS = {True: "fits", False: "does not fit"}
_RUN_COLOURS = {
    "peak": "var(--used)",
    "over the limit": "var(--wasted)",
    "reserved": "var(--reserved)",
    _RAN_OUT: "var(--overflow)",
}


@dataclass(frozen=True)
class Bar:
    label: str
    caption: str
    segments: list[tuple[str, float]]  # a CSS background, and a width
    limit: float | None = None


@dataclass(frozen=True)
class BarChart:
    title: str
    bars: list[Bar]
    legend: list[tuple[str, str]]  # a CSS background and its meaning
    mark: str = ""  # what the line across a bar stands for


def bar_charts(variants: Sequence[Variant]) -> list[BarChart]:
    """Compare each metric that broke a limit, and show what checkpoints hold."""
    plain = (variant.result for variant in variants if not variant.result.remedies)  # those have their own
    broken = dict.fromkeys(f.metric for result in plain for f in result.findings if f.metric)
    charts = [*(_metric_bars(variants, metric) for metric in broken), _checkpoint_bars(variants)]
    fits = [one.result for one in variants if "fit_runs" in one.result.metrics and one.result.tables]
    titles = Counter(_fit_title(result, format_bytes) for result in fits)
    for result in fits:
        is_shared = titles[_fit_title(result, format_bytes)] > 1
        charts.append(
            _fit_bars(result, _fit_title(result, format_exact_bytes if is_shared else format_bytes))
        )
    charts += [
        _remedy_bars(variant, is_alone=len(variants) == 1) for variant in variants if variant.result.remedies
    ]
    return [chart for chart in charts if chart.bars]


def _remedy_bars(variant: Variant, *, is_alone: bool) -> BarChart:
    """The card that the job needs as it stands and with each remedy, against the card that there is."""
    metrics = variant.result.metrics
    capacity = card_bytes(variant.result)
    rows = [(label, one.needed_bytes, one.fits) for label, one in changes_of(variant.result)]
    if needed := metrics.get("needed_bytes"):
        rows.insert(0, ("as it stands", int(needed), needed <= capacity))
    full, colours = (
        max(capacity, *(size for _, size, _ in rows)),
        {True: "var(--used)", False: "var(--wasted)"},
    )
    bars = []
    for label, size, fits in rows:
        caption = f"needs {format_bytes(size)}, {_FITS[fits]}"
        bars.append(Bar(label, caption, [(colours[fits], _percent(size, full))], _percent(capacity, full)))
    legend = [(colours[fits], _FITS[fits]) for fits in colours if any(row[2] == fits for row in rows)]
    title = "Remedies" if is_alone else f"Remedies for {variant.label}"
    return BarChart(title, bars, legend, f"the card, {format_bytes(capacity)}")


def choice_bars(results: Sequence[Result]) -> BarChart | None:
    """One chart for all combinations of `fit`'s knobs: the largest value, or else the needed memory."""
    chosen = [result for result in results if result.choices]
    metric = "largest_fit" if any("largest_fit" in one.metrics for one in chosen) else "needed_bytes"
    full, bars = max((one.metrics.get(metric, 0) for one in chosen), default=0), []
    for result in chosen:
        value = result.metrics.get(metric)
        caption = result.verdict if value is None else f"{metric_value(metric, value)}, {result.verdict}"
        colour = "var(--used)" if result.verdict == "pass" else "var(--wasted)"
        bars.append(Bar(printable(result.name), caption, [(colour, _percent(value, full))] if value else []))
    return BarChart("Largest fit" if metric == "largest_fit" else "Needed memory", bars, []) if bars else None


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
    title, meaning = metric_label(metric), "limit" if any(bar.limit is not None for bar in bars) else ""
    return BarChart(title.capitalize() if metric.endswith("_bytes") else title, bars, [], meaning)


def _fit_title(result: Result, write_size: Callable[[float], str]) -> str:
    title = " on ".join(filter(None, [result.tables[0].title, result.gpu]))
    if result.emulated and result.metrics.get("room_bytes"):
        title += f" with {write_size(card_bytes(result))}"
    return printable(title)


def _fit_bars(result: Result, title: str) -> BarChart:
    """What each value that `fit` tried took of the room. A run that failed otherwise has no bar."""
    table, room = result.tables[0], result.metrics.get("room_bytes", 0)
    runs = [dict(zip(table.columns[1:], row[1:], strict=False)) for row in table.rows]
    longest = max([room, 1, *(cell for run in runs for cell in run.values() if isinstance(cell, int))])
    has_no_size = any(run.get("run") == _RAN_OUT and not run.get("peak_bytes") for run in runs)
    full = longest * _OVERFLOW if has_no_size else longest
    bars, drawn = [], set[str]()
    for row, run in zip(table.rows, runs, strict=True):
        sizes, caption = _sizes_of(run, full)
        segments = [(_RUN_COLOURS[meaning], _percent(size, full)) for meaning, size in sizes.items()]
        label = "=".join(map(str, [*table.columns[:1], *row[:1]]))
        mark = _percent(room, full) if room and segments else None
        bars.append(Bar(printable(label), printable(caption), segments, mark))
        drawn.update(sizes)
    legend = [(colour, meaning) for meaning, colour in _RUN_COLOURS.items() if meaning in drawn]
    return BarChart(title, bars, legend, f"room, {format_bytes(room)}" if room and drawn else "")


def _sizes_of(run: dict[str, str | int], full: float) -> tuple[dict[str, float], str]:
    """The parts of a run's bar by their meaning, and its caption."""
    peak, reserved, end = run.get("peak_bytes"), run.get("reserved_bytes"), str(run.get("run", ""))
    if not isinstance(peak, int):
        return {_RAN_OUT: full} if end == _RAN_OUT else {}, end
    sizes: dict[str, float] = {{"fits": "peak", _RAN_OUT: _RAN_OUT}.get(end, "over the limit"): peak}
    figures = [f"{format_bytes(peak)} peak"]
    if isinstance(reserved, int) and reserved:
        sizes["reserved"] = max(0, reserved - peak)
        figures.append(f"{format_bytes(reserved)} reserved")
    if share := run.get("of the limit"):
        figures.append(f"{share} of the limit")
    return sizes, ", ".join([*figures, end])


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
