"""The shapes of a step's timeline, stacked by category. Lengths are in percent."""

from dataclasses import dataclass
from itertools import groupby

from memleak.model.breakdown import CATEGORIES, Breakdown
from memleak.model.units import format_bytes
from memleak.render.axis import Axis
from memleak.system.text import printable

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
# What stays through the step lies at the bottom.
_STACKED = ("parameters", "optimizer", "other", "gradients", "activations", "temporaries", "workspaces")


@dataclass(frozen=True)
class Drawing:
    layers: list[tuple[str, str]]  # a category, and the points of its polygon
    phases: list[tuple[float, float, str]]  # start, width and name
    levels: list[tuple[float, str]]
    peak: tuple[float, float, str]  # its place from the left and from the top, and its label
    peak_phase: str

    @property
    def lanes(self) -> list[str]:
        """A phase has a lane to itself, so that it has room for its name however short it is."""
        return list(dict.fromkeys(name for _, _, name in self.phases))


def legend_of(breakdown: Breakdown) -> list[tuple[str, int]]:
    """Return each category that is drawn or is at the peak, with its bytes there."""
    drawn = breakdown.timeline.categories if breakdown.timeline else {}
    sizes = {name: breakdown.categories.get(name, 0) for name in CATEGORIES}
    return [(name, size) for name, size in sizes.items() if size or name in drawn]


def drawing_of(breakdown: Breakdown) -> Drawing | None:
    timeline = breakdown.timeline
    count = len(timeline.phases) if timeline else 0
    if not timeline or count < 2 or breakdown.bytes <= 0 or not 0 <= timeline.peak < count:
        return None
    rows = {name: row for name in _STACKED if len(row := timeline.categories.get(name, [])) == count}
    # Older tensors that were freed count below zero, and lower the floor that the rest stands on.
    floor = [sum(min(0, row[index]) for row in rows.values()) for index in range(count)]
    highest = max([breakdown.bytes, *map(sum, zip(*rows.values(), strict=True))])
    x, y = Axis(0, count), Axis(1.04 * highest, min(floor))

    def edge(levels: list[int]) -> list[str]:
        return [f"{x.percent(i + side)},{y.percent(n)}" for i, n in enumerate(levels) for side in (0, 1)]

    layers = []
    for name, row in rows.items():
        top = [below + max(0, size) for below, size in zip(floor, row, strict=True)]
        layers.append((name, " ".join(edge(top) + edge(floor)[::-1])))
        floor = top
    phases, start = [], 0
    for phase, points in groupby(timeline.phases):
        length = len(list(points))
        phases.append((x.percent(start), x.percent(length), printable(phase)))
        start += length
    power = min(len(_UNITS) - 1, (highest.bit_length() - 1) // 10)
    levels = [(at, f"{label} {_UNITS[power]}") for at, label in y.ticks(6, 1024**power)]
    phase = printable(timeline.phases[timeline.peak])
    event = "out of memory at" if breakdown.moment == "out-of-memory" else "peak"
    where = "outside any model" if phase == "other" else f"in {phase}"
    label = f"{event} {format_bytes(breakdown.bytes)} {where}"
    peak = (x.percent(timeline.peak + 0.5), y.percent(breakdown.bytes), label)
    return Drawing(layers, phases, levels, peak, phase)
