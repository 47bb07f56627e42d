"""The verdict table and the details, in colour and wrapped on a terminal, and plain when piped."""

import contextlib
import io
import os
import re
from collections.abc import Iterator, Sequence
from typing import Literal, TextIO

from rich import box
from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from memleak.model.results import Report, Result
from memleak.render.details import details_of
from memleak.render.grids import Grid, verdict_grids
from memleak.render.text import INDENT, PART_GAP, Line, Role, detail_lines
from memleak.render.trends import ASCII_BARS, BARS
from memleak.render.wording import TO_ACCEPT, Tone, caveats, status_of, tally, title_of, update_commands
from memleak.system.text import without_commands

_HUES: dict[Tone, str] = {"good": "green", "caught": "cyan", "bad": "red", "unsure": "yellow", "quiet": "dim"}
_ROLES: dict[Role, str] = {"plain": "", "statement": "", "place": "blue", "source": "italic", "aside": "dim"}
_GAP = 2
# Folded any narrower than this, a name cannot be read. The table overflows the terminal instead.
_NARROWEST_FOLD = 16
_UNLIMITED = 1_000_000
# Where a line may end, best first: between words but not before a unit, then between the parts of a name.
_BREAKS = [re.compile(rule) for rule in (r"(?<=\S)(?<!\(rank) +(?! |[KMGT]?i?B\b)", r"[:/]+", r"[-_.,\[]")]


def show(report: Report, stream: TextIO) -> None:
    """Write the verdict table, the details of each result that has any, and a closing count."""
    with _screen(stream) as screen:
        screen.verdicts(report.results)
        for result in report.results:
            screen.details(result)
        screen.closing(report.results)


def summary(report: Report, stream: TextIO) -> None:
    """Write the verdict table alone."""
    with _screen(stream) as screen:
        screen.verdicts(report.results)


@contextlib.contextmanager
def _screen(stream: TextIO) -> Iterator["_Screen"]:
    screen = _Screen(stream)
    yield screen
    lines = screen.page.getvalue().split("\n")[:-1]
    stream.write(without_commands("".join(f"{line.rstrip(' ')}\n" for line in lines)))
    stream.flush()


def _width(stream: TextIO) -> int:
    if not stream.isatty():
        return _UNLIMITED
    with contextlib.suppress(KeyError, ValueError):
        return max(int(os.environ["COLUMNS"]), 1)
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return os.get_terminal_size(stream.fileno()).columns or 80
    return 80


def _folded(text: Text, room: int) -> list[Text]:
    """Split text into rows no wider than `room`. rich would split a name or a path in mid-word."""
    if text.cell_len <= room:
        return [text]
    plain, start, rows = text.plain, 0, []
    while cell_len(plain[start : start + room + 1]) > room or len(plain) - start > room:
        most = len(chop_cells(plain[start : start + room], room)[0])
        ahead = plain[start : start + most + len(" MiB ")]
        breaks = (
            [found.end() for found in rule.finditer(ahead) if len(ahead[: found.end()].rstrip()) <= most]
            for rule in _BREAKS
        )
        # A break near the start of the row would leave most of it empty.
        length = next((ends[-1] for ends in breaks if ends and ends[-1] > most // 3), most)
        rows.append(Text(ahead[:length].rstrip(), text.style))
        start += length
    return [*rows, Text(plain[start:], text.style)] if start < len(plain) else rows


class _Screen:
    """Builds the output for one stream. Strings only ever reach rich as `Text`, so none is read as markup."""

    def __init__(self, stream: TextIO) -> None:
        self.encoding = getattr(stream, "encoding", None) or "utf-8"
        self.is_unicode = self.text(f"{BARS}─").plain == f"{BARS}─"
        self.bars = BARS if self.is_unicode else ASCII_BARS
        self.width = _width(stream)
        wants_colour = stream.isatty() or bool(os.environ.get("FORCE_COLOR"))
        coloured = wants_colour and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self.page = io.StringIO()
        self.console = Console(
            file=self.page,
            width=_UNLIMITED,
            height=25,
            color_system="standard" if coloured else None,
            force_jupyter=False,
            legacy_windows=False,
        )

    def text(self, content: str, style: str = "") -> Text:
        return Text(content.encode(self.encoding, "backslashreplace").decode(self.encoding), style)

    def verdicts(self, results: Sequence[Result]) -> None:
        for index, (grid, members) in enumerate(verdict_grids(results, self.bars)):
            if index:
                self.console.line()
            widths = self.column_widths(grid, 0)
            if sum(widths) + _GAP * (len(widths) - 1) > self.width:  # the figures matter more
                grid = Grid([column for column in grid.columns if column.heading != "trend"])
            self.table(grid, 0, [_HUES[status_of(result).tone] for result in members])
        for caveat in caveats(results):
            self.wrapped("", [self.text(caveat, "dim")])

    def details(self, result: Result) -> None:
        details = details_of(result, self.bars, with_metrics=True, with_output=True)
        if not details:
            return
        status = status_of(result)
        colour = _HUES[status.tone]
        self.console.line()
        label = self.text(f"{status.label}  ", f"bold {colour}")
        self.wrapped(label, [self.text(title_of(result), "bold")])
        lines = list(detail_lines(details))
        for line in lines:
            self.line(line, colour)
        for index, grid in enumerate(details.grids):
            if lines or index:
                self.console.line()
            self.wrapped(INDENT, [self.text(grid.title, "bold")])
            self.table(grid, len(INDENT))
            if grid.more:
                self.wrapped(INDENT, [self.text(grid.more, "dim")])

    def closing(self, results: Sequence[Result]) -> None:
        counts = tally(results)
        phrases = [self.text(f"{phrase},", f"bold {_HUES[status.tone]}") for status, phrase in counts]
        phrases[-1].right_crop()
        self.console.line()
        self.wrapped("", phrases, gap=" ")
        for command in update_commands(results):  # never folded, so that it can be copied
            self.console.print(self.text(f"{TO_ACCEPT} {command}"), soft_wrap=True)

    def line(self, line: Line, colour: str) -> None:
        parts = [self.text(text, _ROLES.get(role, colour)) for text, role in line.parts if text]
        # Sites and paths come in lists, where a continued one must not look like the next.
        self.wrapped(line.margin, parts, hang=2 if line.parts[0][1] == "place" else 0)

    def wrapped(self, margin: str | Text, parts: list[Text], gap: str = PART_GAP, hang: int = 0) -> None:
        """Set parts side by side after the margin. One that does not fit starts a row, indented by `hang`."""
        lead = self.text(margin, "dim" if margin.strip() else "") if isinstance(margin, str) else margin
        room = max(self.width - len(lead), _NARROWEST_FOLD)
        rows: list[Text] = []
        for part in parts:
            free = room - (hang if len(rows) > 1 else 0) - (rows[-1].cell_len + len(gap) if rows else 0)
            if part.cell_len > free:
                rows += _folded(part, room - hang)
            else:
                rows[-1:] = [Text(gap).join([*rows[-1:], part])]
        for index, row in enumerate(rows or [Text()]):
            start = " " * (len(lead) + hang) if index else lead
            self.console.print(Text.assemble(start, row), soft_wrap=True)

    def table(self, grid: Grid, indent: int, colours: Sequence[str] = ()) -> None:
        """Draw a grid. `colours` has one for each row of a verdict table."""
        rule = box.Box(str(box.SIMPLE_HEAD).replace("─", "─" if self.is_unicode else "-"))
        table = Table(box=rule, show_edge=False, pad_edge=False, border_style="dim", header_style="")
        table.padding = (0, _GAP - 1, 0, 0)
        widths = self.column_widths(grid, indent)
        for column, width in zip(grid.columns, widths, strict=True):
            heading = Text.assemble(self.text(column.heading, "bold"))  # leaves the padding unstyled
            side: Literal["left", "right"] = "right" if column.numeric else "left"
            table.add_column(heading, justify=side, width=width, overflow="fold")
        for index, row in enumerate(grid.rows):
            styles = {"verdict": f"bold {colours[index]}", "trend": colours[index]} if colours else {}
            pairs = zip(row, grid.columns, strict=True)
            cells = [self.text(cell, styles.get(column.heading, "")) for cell, column in pairs]
            table.add_row(*(Text("\n").join(rows) for rows in map(_folded, cells, widths)))
        self.console.print(Padding(table, (0, 0, 0, indent), expand=False))

    def column_widths(self, grid: Grid, indent: int) -> list[int]:
        """Narrow the widest columns of words until the table fits. Numbers keep their full width."""
        texts = ([column.heading, *column.cells] for column in grid.columns)
        widths = [max(cell_len(self.text(cell).plain) for cell in cells) for cells in texts]
        foldable = [index for index, column in enumerate(grid.columns) if not column.numeric]
        excess = indent + sum(widths) + _GAP * (len(widths) - 1) - self.width
        for _ in range(excess if foldable else 0):
            widest = max(foldable, key=widths.__getitem__)
            if widths[widest] <= _NARROWEST_FOLD:
                break
            widths[widest] -= 1
        return widths
