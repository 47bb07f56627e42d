"""The diagnosis of one result as plain text. The terminal adds colour and wrapping to the same lines."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from memleak.model.results import Result
from memleak.render.details import Details, Fact, Item, details_of, list_metrics
from memleak.render.grids import Grid
from memleak.render.wording import TO_ACCEPT, caveats, device_of, status_of, title_of, update_commands
from memleak.system.text import without_commands

Role = Literal["plain", "statement", "trend", "place", "source", "aside"]
INDENT = " " * 6
PART_GAP = " " * 3
_LABEL_WIDTH = len("kept alive by  ")


@dataclass(frozen=True)
class Line:
    """A margin, then parts that are set side by side where they fit."""

    margin: str
    parts: list[tuple[str, Role]]

    def __str__(self) -> str:
        return (self.margin + PART_GAP.join(text for text, _ in self.parts if text)).rstrip()


def describe(result: Result) -> str:
    """Return everything that is known about the result."""
    details = details_of(result)
    lines = [f"{status_of(result).label}  {title_of(result)}", *map(str, detail_lines(details))]
    lines += map(str, circumstance_lines(result))
    for grid in details.grids:
        lines += ["", *(f"{INDENT}{line}".rstrip() for line in grid_lines(grid))]
    lines += [f"{INDENT}{TO_ACCEPT} {command}" for command in update_commands([result])]
    return without_commands("\n".join(lines))


def detail_lines(details: Details) -> Iterator[Line]:
    """Lay out all the details but the tables."""
    for statement in details.statements:
        *leading, last = statement.lines
        yield from (Line(INDENT, [(text, "statement")]) for text in leading)
        yield Line(INDENT, [(last, "statement"), (statement.sparkline, "trend")])
        yield from _fact_lines(statement.facts)
    yield from (Line(INDENT, [(text, "aside")]) for text in details.traceback)
    yield from _fact_lines(details.remarks)


def _fact_lines(facts: list[Fact]) -> Iterator[Line]:
    for fact in facts:
        role: Role = "place" if fact.is_code else "plain"
        rows: list[list[tuple[str, Role]]] = []
        for item in fact.items:
            via = item.via and f"via {item.via}"
            rows.append([(item.text, role), (item.amount, "plain"), (item.source, "source"), (via, "aside")])
        if fact.more:
            rows.append([(fact.more, "aside")])
        for index, parts in enumerate(rows):
            yield Line(INDENT + ("" if index else fact.label).ljust(_LABEL_WIDTH), parts)


def circumstance_lines(result: Result) -> Iterator[Line]:
    """What the verdict table would say, for a reader who has none."""
    extent = f"{result.steps:,} step{'s' * (result.steps != 1)}" if result.steps else ""
    run = " on ".join(filter(None, [extent, device_of(result)]))
    measured = ": ".join(filter(None, [run, list_metrics(result, list(result.metrics))]))
    items = [Item(text) for text in (measured, *caveats([result])) if text]
    return _fact_lines([Fact("measured", items)])


def grid_lines(grid: Grid) -> Iterator[str]:
    yield grid.title
    widths = [max(map(len, [column.heading, *column.cells])) for column in grid.columns]
    for row in [tuple(column.heading for column in grid.columns), *grid.rows]:
        cells = zip(row, widths, grid.columns, strict=True)
        yield "  ".join(cell.rjust(w) if column.numeric else cell.ljust(w) for cell, w, column in cells)
    if grid.more:
        yield grid.more
