"""Chooses the values to run. A curve predicts the edge, and only runs on both sides of it settle it."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

# Under a limit nothing stops a run that is far too large, so values rise by no more than this at once.
_MOST_GROWTH = 16
_PATIENCE = 3  # runs that may fail to halve the gap before the next one must
_NOISE = 0.01  # about how far fragmentation moves an edge, as a share of its value
_NEAR = 1.1  # a curve that puts the edge further above a failure than this has the wrong shape
_Point = tuple[int, float]


@dataclass(frozen=True)
class Reading:
    """What one run says about the edge. Sizes are shares of the room that there is."""

    value: int
    fits: bool
    load: float  # what it needed. If it ran out of memory, what it had asked for until then
    ran_out: bool = False
    stranded: float = 0  # what the allocator held and could not use, when it ran out


def next_value(
    values: range, readings: Sequence[Reading], expected: Mapping[int, float] | None = None
) -> int | None:
    """Return the value to run next, or None once the readings enclose the edge.

    `expected` has loads that were measured elsewhere, such as on another card. They only guide the choice.
    """
    low, high = _gap(values, readings)
    if high - low <= 1:
        return None
    loads = dict(expected or {}) | {one.value: one.load for one in readings if not one.ran_out}
    if not loads:
        return values[0]
    has_failure, guess = high < len(values), _predict(values, loads, readings, high)
    middle = _middle(values, low, high) if has_failure else len(values) - 1
    if has_failure and (_has_stalled(values, readings) or _is_far_off(values, guess, high)):
        index = middle
    elif guess >= high:
        index = max(middle, high - _stride(values, readings, high))
    elif guess <= low:
        index = min(middle, low + _stride(values, readings, low))
    else:
        index = guess
    index = min(index, bisect_right(values, _MOST_GROWTH * max(1, *loads)) - 1)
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


def _is_far_off(values: range, guess: int, high: int) -> bool:
    return guess > high and (guess == len(values) or values[guess] > _NEAR * values[high])


def _stride(values: range, readings: Sequence[Reading], index: int) -> int:
    """Step from an end of the gap: to its neighbour first, and further for each run that was near it."""
    value, last = values.start + index * values.step, readings[-1].fits if readings else None
    near = [one for one in readings if one.fits == last and abs(one.value - value) <= _reach(values, value)]
    if len(near) < 2:
        return 1
    covered = max(abs(one.value - value) for one in near)
    return max(covered, int(_NOISE * value), values.step) // values.step


def _reach(values: range, value: int) -> float:
    return max(2 * values.step, value / 2)


def _predict(values: range, loads: Mapping[int, float], readings: Sequence[Reading], high: int) -> int:
    """Return the index of the last value that should fit, or `len(values)` if the curve never gets there."""
    failure = next((one for one in readings if one.ran_out and values.index(one.value) == high), None)
    points = sorted(loads.items())
    curve = _curve(_nearest(points))
    if failure and failure.load > curve(failure.value):  # even the part that ran took more than the curve
        curve = _curve([*_nearest(points)[-1:], (failure.value, failure.load)])
    stranded = failure.stranded / max(1, failure.value) if failure else 0
    first = max((bisect_right(values, value) for value, load in points if load <= 1), default=0)
    index = bisect_right(values, 1 + 1e-12, lo=max(0, first - 1), key=lambda v: curve(v) + stranded * v)
    return index if index == len(values) else index - 1


def _nearest(points: Sequence[_Point]) -> Sequence[_Point]:
    """Return the three that lie nearest to where the room is used up."""
    end = next((index for index, (_, load) in enumerate(points) if load > 1), len(points) - 1) + 1
    end = max(end, min(3, len(points)))
    return points[max(0, end - 3) : end]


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
