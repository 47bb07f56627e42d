"""What the HTML page draws for a workload: its series by step, with a curve for each variant."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from memleak.model.results import Result, Series
from memleak.model.units import format_bytes, parse_size
from memleak.render.axis import Axis
from memleak.render.colours import colours
from memleak.render.listing import Listing, listing_of
from memleak.render.trends import faulty_series
from memleak.render.wording import split_variant, title_of
from memleak.system.text import printable

# A point takes about 30 bytes, so curves share a budget. None needs more points than a chart has pixels.
_PAGE_POINTS, _FEWEST_POINTS, _MOST_POINTS = 10_000, 200, 1000
_PAGE_CELLS = 6000  # of the tables of samples, at about 18 bytes each
_SERIES_TITLES = {
    "tensor": "Tensor memory",
    "collected": "Tensor memory held by cycles",
    "reserved": "Reserved memory",
    "python": "Python objects",
    "native": "Native heap",
    "resident": "Resident memory",
    "copied": "Memory copied from the parent",
    "fd": "Open descriptors",
    "thread": "Threads",
    "process": "Child processes",
    "checkpoint": "Checkpoint size",
}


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
    strides: list[int]  # steps between the samples on the straight line that ends at each point
    baseline: float | None
    is_at_fault: bool


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str  # of the axis; empty for counts
    scale: float  # bytes in that unit
    from_zero: bool
    curves: list[Curve]
    listing: Listing

    def axes(self) -> tuple[Axis, Axis]:
        """The axis of steps, and that of values."""
        steps = sorted({step for curve in self.curves for step in curve.steps})
        levels = [n for curve in self.curves for n in (*curve.values, curve.baseline) if n is not None]
        low, high = min([0, *levels] if self.from_zero else levels), max(levels)
        x_margin, y_margin = 0 if len(steps) > 1 else 0.5, max((high - low) // 16, 1)
        y = Axis(high + y_margin, low - y_margin if low else 0)
        return Axis(steps[0] - x_margin, steps[-1] + x_margin), y


def variants_of(results: Sequence[Result]) -> list[Variant]:
    """Label and colour the results of one workload."""
    variants: list[Variant] = []
    warm, cool = colours(has_findings=True), colours(has_findings=False)
    one_name = len({result.name for result in results}) == 1
    for result in results:
        workload, variant = split_variant(result.name)
        if one_name and result.rank is not None:
            label = f"rank {result.rank}"
        else:
            label = title_of(result).removeprefix(f"{workload}:" if variant else "")
        variants.append(Variant(result, label, next(warm if result.findings else cool)))
    return variants


def step_charts(variants: Sequence[Variant], share_of_page: float = 1) -> list[Chart]:
    """Chart each series that is at fault in some variant, then the judged device's tensor bytes."""
    at_fault = [_key(s) for variant in variants for s in faulty_series(variant.result)]
    judged = [_key(s) for variant in variants for s in variant.result.series[:1]]
    # Each rank has a device of its own, so the judged series share a chart whatever their device.
    groups: dict[object, list[tuple[Variant, Series]]] = {}
    for key in dict.fromkeys([*at_fault, *judged]):
        for variant in variants:
            for index, series in enumerate(variant.result.series):
                if _key(series) == key and series.steps and series.values:
                    groups.setdefault(key if index else None, []).append((variant, series))
    shown = [members for key, members in groups.items() if key is None or key in at_fault]
    share = share_of_page / max(sum(map(len, shown)), 1)
    faulty = [any(_key(s) in at_fault for _, s in group) for group in shown]
    return [_chart(group, is_faulty, share) for group, is_faulty in zip(shown, faulty, strict=True)]


def _key(series: Series) -> tuple[str | None, ...]:
    return series.name, series.device, series.process, series.phase


def _chart(members: list[tuple[Variant, Series]], at_fault: bool, share: float) -> Chart:
    """`share` is that of each curve in the page."""
    first = members[0][1]
    devices = ", ".join(dict.fromkeys(series.device for _, series in members))
    title = _SERIES_TITLES.get(first.name, first.name) + ("" if devices == "host" else f" on {devices}")
    title += f" in {first.process or first.phase}" if first.process or first.phase else ""
    low, high = (pick(pick(series.values) for _, series in members) for pick in (min, max))
    # An axis from zero would hide a small leak in a large model, and any other would dramatise noise.
    fitted = at_fault and high > low
    # The unit is small enough for the rise to show within a few decimals.
    size = min(high, 1024 * (high - low)) if fitted else high
    unit = format_bytes(size).split()[1] if first.unit == "bytes" else ""
    points = min(max(int(_PAGE_POINTS * share), _FEWEST_POINTS), _MOST_POINTS)
    curves = [_curve(*member, points) for member in members]
    listing = listing_of([series for _, series in members], int(_PAGE_CELLS * share * len(members)))
    return Chart(printable(title), unit, parse_size(f"1{unit}"), not fitted, curves, listing)


def _curve(variant: Variant, series: Series, most_points: int) -> Curve:
    samples = list(zip(series.steps, series.values, strict=False))
    if len(corners := _corners(samples)) > most_points:
        corners = _corners(_thinned(samples, most_points))
    steps, values, strides = map(list, zip(*corners, strict=True))
    baseline = _baseline(variant.result, series)
    is_at_fault = any(series is one for one in faulty_series(variant.result))
    return Curve(variant.label, variant.colour, steps, values, strides, baseline, is_at_fault)


def _corners(samples: list[tuple[int, int]]) -> list[tuple[int, int, int]]:
    """The step, value and stride of each sample that is not exactly midway between its neighbours."""
    moves = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(samples)]
    turns = zip(samples[1:], pairwise([*moves, (0, 0)]), strict=True)
    return [(*samples[0], 0), *((*sample, move[0]) for sample, (move, onward) in turns if move != onward)]


def _thinned(samples: list[tuple[int, int]], most_points: int) -> list[tuple[int, int]]:
    """Keep the ends, and the lowest and highest of each stretch, so that floors and spikes survive."""
    length = math.ceil(len(samples) / (most_points // 2 - 1))
    stretches = [samples[start : start + length] for start in range(0, len(samples), length)]
    extremes = (pick(part, key=lambda sample: sample[1]) for part in stretches for pick in (min, max))
    return sorted({samples[0], samples[-1], *extremes})


def _baseline(result: Result, series: Series) -> float | None:
    """Where the series would end if it held the baseline's resident bytes."""
    change = result.metrics.get("resident_bytes", math.nan) - result.baseline.get("resident_bytes", math.nan)
    return series.values[-1] - change if series is result.series[0] and math.isfinite(change) else None
