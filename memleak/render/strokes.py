"""The order and the dashes in which a chart's curves are drawn, so that none hides another."""

from bisect import bisect_left
from dataclasses import dataclass

from memleak.render.axis import Axis
from memleak.render.charts import Chart, Curve

_DASH = 9  # pixels
_LINE_WIDTH = 1  # in percent of the chart's height
_COMPARED_PLACES = 16


@dataclass(frozen=True)
class Stroke:
    curve: Curve
    dashes: str = ""  # as SVG's stroke-dasharray has them
    offset: int = 0


def strokes_of(chart: Chart) -> list[Stroke]:
    """From the bottom up, with those at fault on top. Curves that coincide take turns along one line."""
    _, y = chart.axes()
    lines: list[list[Curve]] = []
    for curve in sorted(chart.curves, key=lambda one: (one.is_at_fault, one.steps[0] - one.steps[-1])):
        if line := next((line for line in lines if _follows(curve, line[0], y)), None):
            line.append(curve)
        else:
            lines.append([curve])
    strokes = []
    for lowest, *others in lines:
        strokes.append(Stroke(lowest))
        dashes = f"{_DASH} {_DASH * len(others)}"
        strokes += [Stroke(curve, dashes, _DASH * turn) for turn, curve in enumerate(others)]
    return strokes


def _follows(curve: Curve, other: Curve, y: Axis) -> bool:
    """Whether the curve lies on the other, of its own kind, all the way after warm-up."""
    first, last = min(max(curve.steps[0], 1), curve.steps[-1]), curve.steps[-1]
    if curve.is_at_fault != other.is_at_fault or first < other.steps[0] or last > other.steps[-1]:
        return False
    places = (first + (last - first) * n / _COMPARED_PLACES for n in range(_COMPARED_PLACES + 1))
    return all(
        abs(y.percent(_level(curve, at)) - y.percent(_level(other, at))) < _LINE_WIDTH for at in places
    )


def _level(curve: Curve, step: float) -> float:
    after = min(bisect_left(curve.steps, step), len(curve.steps) - 1)
    if not after or curve.steps[after] == curve.steps[after - 1]:
        return curve.values[after]
    share = (curve.steps[after] - step) / (curve.steps[after] - curve.steps[after - 1])
    return curve.values[after] - share * (curve.values[after] - curve.values[after - 1])
