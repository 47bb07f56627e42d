"""Memory against the clock: a table with a small curve in each row, and the charts of the HTML page."""

import time
from collections import Counter
from dataclasses import dataclass

from memleak.model.history import History, MarkKind, Track
from memleak.model.units import format_bytes, parse_size
from memleak.render.axis import Axis
from memleak.render.colours import colours
from memleak.render.grids import Column, Grid
from memleak.render.wording import first_rows
from memleak.system.text import printable

LONG_SECONDS = 60  # a shorter job has no table
_WIDTH = 24
_CALM_SHARE = 0.1  # of its level, that the full height of a curve stands for at the least
_MARKS: dict[MarkKind, tuple[str, str]] = {
    "save": ("S", "save"),
    "evaluation": ("V", "evaluation"),
    "epoch": ("E", "new epoch"),
}
_UNITS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


def _unit_of(seconds: float) -> tuple[str, int]:
    return next(((name, size) for name, size in _UNITS.items() if seconds >= 3 * size), ("seconds", 1))


def _start_of(history: History) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(history.started))


def _what(track: Track) -> str:
    return "resident" if track.name == "resident" else printable(f"tensors on {track.device}")


def _cell(seconds: float, history: History) -> int:
    return min(_WIDTH - 1, int(_WIDTH * seconds / max(history.seconds, _WIDTH)))


def _curve(track: Track, history: History, bars: str) -> str:
    highest: dict[int, int] = {}
    for seconds, value in zip(track.seconds, track.values, strict=False):
        cell = _cell(seconds, history)
        highest[cell] = max(value, highest.get(cell, 0))
    low, high = min(highest.values()), max(highest.values())
    span = max(high - low, _CALM_SHARE * high, 1)
    levels = {cell: bars[round((value - low) / span * (len(bars) - 1))] for cell, value in highest.items()}
    return "".join(levels.get(cell, " ") for cell in range(_WIDTH))


def history_grid(history: History, bars: str) -> Grid:
    tracks, more = first_rows([one for one in history.tracks if one.values and one.seconds])
    rows = [
        [
            printable(one.process),
            _what(one),
            _curve(one, history, bars),
            *map(format_bytes, (one.values[-1], max(one.values))),
        ]
        for one in tracks
    ]
    shown = [kind for kind in _MARKS if any(mark.kind == kind for mark in history.marks)]
    for kind in shown:
        cells = Counter(_cell(mark.seconds, history) for mark in history.marks if mark.kind == kind)
        rows.append(
            ["", _MARKS[kind][1], "".join("^" if cells[cell] else " " for cell in range(_WIDTH)), "", ""]
        )
    headings = ("process", "memory", "over time", "last", "highest")
    columns = [Column(name, [row[index] for row in rows], index > 2) for index, name in enumerate(headings)]
    unit, size = _unit_of(history.seconds)
    return Grid(
        columns, f"Memory in the {history.seconds / size:,.0f} {unit} from {_start_of(history)}", more
    )


@dataclass(frozen=True)
class HistoryChart:
    """Positions are in percent."""

    title: str
    axis: str
    times: list[tuple[float, str]]
    levels: list[tuple[float, str]]
    curves: list[tuple[str, str, str]]  # a process, its colour, and the points of its line
    marks: list[tuple[float, str, str]]  # with its letter and its name

    @property
    def legend(self) -> list[str]:
        return list(dict.fromkeys(f"{letter}: {name}" for _, letter, name in self.marks))


def history_charts(history: History | None) -> list[HistoryChart]:
    """Return one for the resident memory, and one for the tensors of each device."""
    if history is None or history.seconds <= 0:
        return []
    groups: dict[str, list[Track]] = {}
    for track in (one for one in history.tracks if any(one.values)):
        groups.setdefault(_what(track), []).append(track)
    hues = dict(
        zip(dict.fromkeys(one.process for one in history.tracks), colours(has_findings=False), strict=False)
    )
    x, (unit, size), charts = Axis(0, history.seconds), _unit_of(history.seconds), []
    marks = [(x.percent(one.seconds), *_MARKS[one.kind]) for one in history.marks]
    for what, tracks in groups.items():
        highest = max(max(one.values) for one in tracks)
        y, name = Axis(1.06 * highest, 0), format_bytes(highest).split()[1]
        curves = []
        for one in tracks:
            points = (
                f"{x.percent(at)},{y.percent(n)}" for at, n in zip(one.seconds, one.values, strict=False)
            )
            curves.append((printable(one.process), hues[one.process], " ".join(points)))
        levels = [(at, f"{label} {name}") for at, label in y.ticks(6, parse_size(f"1{name}"))]
        title = "Resident memory" if what == "resident" else what.capitalize()
        axis = f"{unit} from {_start_of(history)}"
        charts.append(HistoryChart(f"{title} over time", axis, x.ticks(6, size), levels, curves, marks))
    return charts
