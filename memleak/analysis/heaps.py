"""What is particular to the series of the two heaps, which are noisy and have few samples."""

from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate, pairwise
from statistics import median

from memleak.analysis.trend import Trend, assess
from memleak.model.results import Series

PLAIN_RATE = 1024  # a log of numbers that grows by less is only noted
HEAP_WARM_UP = 16  # steps
_SETTLED_BYTES = 64 * 1024
_FUNCTION_BYTES = 160
_FEWEST_INTERVALS = 6


def _part_from(series: Series, step: float) -> Series:
    """Return the samples from the last one up to `step` on."""
    start = max(0, bisect_right(series.steps, step) - 1)
    return replace(series, steps=series.steps[start:], values=series.values[start:])


def _rates_from(series: Series, step: float) -> list[float]:
    part = _part_from(series, step)
    samples = pairwise(zip(part.steps, part.values, strict=True))
    return [(y - x) / (b - a) for (a, x), (b, y) in samples if b > a]


def _gain_from(series: Series, step: float) -> float:
    """Return what the floor has gained since `step`, less its largest jump, which may be an import."""
    levels = accumulate(reversed(_part_from(series, step).values), min)
    gains = [later - earlier for later, earlier in pairwise(levels)]
    return sum(gains) - max(gains, default=0)


def late_gain(heap: Series) -> float:
    return _gain_from(heap, heap.steps[-1] / 2)


def has_settled_enough(heap: Series) -> bool:
    """Say whether a heap that never quite settles, as under a large framework, gains too little to matter."""
    rates = _rates_from(heap, heap.steps[-1] / 2)
    if heap.steps[-1] >= HEAP_WARM_UP and rates and median(rates) >= PLAIN_RATE and min(rates) > 0:
        return False  # however little that has come to in a short run
    return late_gain(heap) <= max(PLAIN_RATE * heap.steps[-1] / 2, _SETTLED_BYTES)


def steady_growth(heap: Series, allowance: float, slack: float) -> Trend | None:
    """Find a rise on which most intervals agree. Among so few, one odd sample bends the floor's pace."""
    length = heap.steps[-1]
    rates = _rates_from(heap, length / 4)
    is_saw = any(a - b > slack for a, b in pairwise(heap.values))  # which also climbs on most steps
    if len(rates) < _FEWEST_INTERVALS or is_saw:
        return None
    rate, half = median(rates), len(rates) // 2
    is_even = sum(abs(one - rate) <= rate / 4 for one in rates) >= 0.8 * len(rates)
    keeps_pace = median(rates[half:]) >= 0.95 * median(rates[:half]) and max(rates[-2:]) >= rate / 2
    is_notable = min((rate - allowance) * length / 2, late_gain(heap) - allowance * length / 4) > slack
    return Trend("growing", rate) if is_even and keeps_pace and is_notable else None


def is_plain(heap: Series, counts: Series | None) -> bool | None:
    """Say whether the objects that are not plain data, which `counts` has, are little of a heap's gain."""
    if counts is None or len(counts.steps) < 3 or counts.steps[-1] < heap.steps[-1] / 2:
        return None
    since = heap.steps[-1] / 4
    return _FUNCTION_BYTES * _gain_from(counts, since) <= _gain_from(heap, since) / 4


def counted_growth(heap: Series, counts: Series, allowance: float) -> Trend | None:
    """A few hundred bytes a step hide in a heap's noise, but a count of objects has none."""
    rate = median(_rates_from(heap, heap.steps[-1] / 2) or [0])
    counted = assess(counts.steps, counts.values, is_count=True)
    is_growing = rate > allowance and counted.state == "growing"
    return Trend("growing", rate, counted.gap, counted.is_slowing) if is_growing else None
