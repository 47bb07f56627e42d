"""Chooses the values to run. A curve predicts the edge, and only runs on both sides of it settle it."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

# Under a limit nothing stops a run that is far too large, so values rise by no more than this at once.
_MOST_GROWTH = 16
_PATIENCE = 4  # predictions that may fail to halve the gap before a run must
_NOISE = 0.005  # about how far from its prediction fragmentation puts an edge, as a share of its value
_NEAR = 1.05  # a curve that puts the edge further above a failure than this has the wrong shape
_DOUBT = 1.5  # failures within this of each other came from the same curve
_FLAT = 1.001  # a peak that has risen by less is one that the value has no part in, such as the optimizer's
_Point = tuple[int, float]


@dataclass(frozen=True)
class Reading:
    """What one run says about the edge. Sizes are shares of the room that there is."""

    value: int
    fits: bool
    load: float  # what it needed. If it ran out of memory, what it had asked for until then
    ran_out: bool = False
    reserved: float = 0  # what the allocator took, cache included
    was_pressed: bool = False  # it fitted only because the allocator gave cache back


def next_value(
    values: range, readings: Sequence[Reading], expected: Mapping[int, float] | None = None
) -> int | None:
    """Return the value to run next, or None once the readings enclose the edge.

    `expected` has loads that were measured elsewhere, such as on another card. They only guide the choice.
    """
    low, high = _gap(values, readings)
    if high - low <= 1:
        return None
    if not readings and not expected:
        return values[0]
    whole = sorted((one for one in readings if not one.ran_out), key=lambda one: one.value)
    failure = next((one for one in readings if values.index(one.value) == high), None)
    guess = _predict(values, whole, expected or {}, failure)
    middle = _middle(values, low, high) if failure else len(values) - 1
    if failure and _is_curve_wrong(values, readings, failure, guess):
        index = middle
    elif guess >= high:
        index = max(middle, high - _stride(values, readings, failure))
    elif guess <= low:
        index = min(middle, low + _stride(values, readings, failure))
    else:
        index = middle if _has_stalled(values, readings) else guess
    reach = max([1, *(expected or {}), *(one.value for one in whole)])
    index = min(index, bisect_right(values, _MOST_GROWTH * reach) - 1)
    return values[min(max(index, low + 1), high - 1)]


def _gap(values: range, readings: Sequence[Reading]) -> tuple[int, int]:
    """Return the indices of the largest value that fits and the smallest that does not, or one beyond."""
    low = max((values.index(one.value) for one in readings if one.fits), default=-1)
    high = min((values.index(one.value) for one in readings if not one.fits), default=len(values))
    return low, high


def _middle(values: range, low: int, high: int) -> int:
    """Halve a wide gap by ratio, since the edge is as likely to be near 10 as near 100."""
    if low < 0 or values[high] < 4 * max(1, values[low]):
        return (low + high) // 2
    return bisect_right(values, math.sqrt(max(1, values[low]) * values[high])) - 1


def _has_stalled(values: range, readings: Sequence[Reading]) -> bool:
    (low, high), (was_low, was_high) = _gap(values, readings), _gap(values, readings[:-_PATIENCE])
    return was_high < len(values) and high - low > (was_high - was_low) / 2


def _is_curve_wrong(values: range, readings: Sequence[Reading], failure: Reading, guess: int) -> bool:
    """A run that broke off hides how much it needed, so after two of them only a fit corrects the curve."""
    if guess == len(values) or values[max(0, guess)] > _NEAR * failure.value + values.step:
        return True
    is_refuted = values[max(0, guess)] >= failure.value
    return is_refuted and sum(one.ran_out and one.value < _DOUBT * failure.value for one in readings) > 1


def _stride(values: range, readings: Sequence[Reading], failure: Reading | None) -> int:
    """Return how far to step from an end of the gap. It doubles while such steps fall short."""
    least = max(1, int(_NOISE * failure.value / values.step)) if failure and failure.ran_out else 1
    stride, misses = least, 0
    for earlier, later in pairwise(readings):
        is_short = later.fits == earlier.fits and abs(later.value - earlier.value) <= stride * values.step
        misses = misses + 1 if is_short else 0
        stride = least << max(0, misses - 1)
    return stride


def _predict(
    values: range, whole: Sequence[Reading], expected: Mapping[int, float], failure: Reading | None
) -> int:
    """Return the index of the last value that should fit, or `len(values)` if the curve never gets there.

    A card is full when the allocator's reserved bytes fill it. Once it has had to give cache back, those
    no longer lie on one curve, so the tensors' curve is taken, with the overhead of the largest run.
    """
    if any(one.was_pressed for one in whole):
        top = whole[-1]
        overhead = max(0, top.reserved - top.load) / max(1, top.value)
        loads = {one.value: one.load + overhead * one.value for one in whole}
    else:
        loads = {**expected, **{one.value: max(one.load, one.reserved) for one in whole}}
    points = sorted(loads.items())
    curve = _curve(_nearest(points))
    if failure and failure.ran_out and failure.load > _NEAR * curve(failure.value):
        return len(values)  # even the part that ran took more, so it is not that curve
    first = max((bisect_right(values, value) for value, load in points if load <= 1), default=0)
    index = bisect_right(values, 1 + 1e-12, lo=max(0, first - 1), key=curve)
    return index if index == len(values) else index - 1


def _nearest(points: Sequence[_Point]) -> Sequence[_Point]:
    """Return the three that lie nearest to where the room is used up."""
    end = next((index for index, (_, load) in enumerate(points) if load > 1), len(points) - 1) + 1
    end = max(end, min(3, len(points)))
    start = max(0, end - 3)
    # With two points on the rise, one from the flat start would only bend the line.
    is_flat = start > 0 and points[start][1] < _FLAT * points[0][1]
    return points[start + is_flat : end]


def _curve(points: Sequence[_Point]) -> Callable[[int], float]:
    """A parabola where the points bend upwards, as attention does, and otherwise a line."""
    x2, y2 = points[-1]
    if len(points) == 1:  # at worst, all of it grows with the value
        return lambda value: y2 * max(1, value) / max(1, x2)
    x1, y1 = points[-2]
    slope, bend = max(0, (y2 - y1) / (x2 - x1)), 0.0
    if len(points) > 2:
        x0, y0 = points[-3]
        bend = max(0, (slope - (y1 - y0) / (x1 - x0)) / (x2 - x0))
    return lambda value: y2 + (value - x2) * (slope + bend * max(0, value - x1))
