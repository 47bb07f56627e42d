"""GitHub-flavoured Markdown, for a pull request or a step summary.

Text from users goes in code spans and fences. Backslashes would not do: GitHub still turns an escaped
`@name` into a mention and `#1` into a link.
"""

import re
from collections.abc import Iterable, Sequence

from memleak.model.results import Report, Result
from memleak.render.details import details_of, has_regressed
from memleak.render.fitting import MAX_BYTES, clipped, leading, size_of
from memleak.render.grids import Grid, metrics_grid, verdict_grids
from memleak.render.text import INDENT, detail_lines
from memleak.render.wording import (
    TO_ACCEPT,
    Tone,
    caveats,
    environment_of,
    status_of,
    tally,
    title_of,
    update_commands,
    worst_first,
)

_ICONS: dict[Tone, str] = {"good": "✅", "caught": "🎯", "bad": "❌", "unsure": "⚠️", "quiet": "⏭️"}
_MOST_ROWS, _NOTICE_BYTES = 2000, 500
_FIGURE = re.compile(r"[-+\d][-+\d.,% ()eKMGTiB]*|[▁-█]+|same")


def render(report: Report) -> str:
    blocks = _page(report, _tables(report.results), [(one, _details(one)) for one in report.results])
    return "\n\n".join(blocks if size_of(blocks) <= MAX_BYTES else _shortened(report)) + "\n"


def _page(report: Report, tables: list[str], explained: Sequence[tuple[Result, list[str]]]) -> list[str]:
    counts = tally(report.results)
    blocks = [f"## {_ICONS[counts[0][0].tone]} memleak: {', '.join(phrase for _, phrase in counts)}", *tables]
    blocks += [caveat.replace("*", r"\*") for caveat in caveats(report.results)]
    blocks += [block for result, details in explained if not result.ok for block in details]
    if expected := [block for result, details in explained if result.ok for block in details]:
        blocks += ["<details><summary>Results that were as expected</summary>", *expected, "</details>"]
    if environment := environment_of(report):
        blocks.append(" · ".join(_code(f"{name} {value}") for name, value in environment.items()))
    return blocks + [f"{TO_ACCEPT} {_code(command)}" for command in update_commands(report.results)]


def _shortened(report: Report) -> list[str]:
    """Return a page with the worst results: a third of it for their rows, and the rest for their details."""
    results = worst_first(report.results)
    rows = leading(results[:_MOST_ROWS], _tables, MAX_BYTES // 3)
    tables, explained = _tables(rows), []
    room = MAX_BYTES - size_of(_page(report, tables, [])) - _NOTICE_BYTES
    for result in results:
        details = list(leading(_details(result, MAX_BYTES // 20), list, MAX_BYTES // 10))
        if (room := room - size_of(details)) < 0:
            break
        explained.append((result, details))
    shown = f"of {len(results):,} results, the worst {len(rows):,} have a row and {len(explained):,} details"
    notice = f"Shortened to fit GitHub's limit: {shown}. The JSON and HTML reports have everything."
    return _page(report, [notice, *tables], explained)


def _tables(results: Sequence[Result]) -> list[str]:
    return [_verdicts(grid, members) for grid, members in verdict_grids(results)]


def _verdicts(grid: Grid, results: Sequence[Result]) -> str:
    rows = _cells(grid)
    for row, result, verdict in zip(rows, results, grid.columns[0].cells, strict=True):
        row[0] = f"{_ICONS[status_of(result).tone]} {verdict}"
    return _table(grid, [column.heading for column in grid.columns], rows)


def _details(result: Result, most_bytes: int = MAX_BYTES) -> list[str]:
    details = details_of(result, with_metrics=True)
    blocks = []
    if lines := "\n".join(str(line).removeprefix(INDENT) for line in detail_lines(details)):
        lines = clipped(lines, most_bytes)
        fence = _backticks_around(lines, 3)
        blocks.append(f"{fence}text\n{lines}\n{fence}")
    for grid in [
        *([metrics_grid(result)] if result.baseline and not has_regressed(result) else []),
        *details.grids,
    ]:
        table = _table(grid, [_code(column.heading) for column in grid.columns], _cells(grid))
        blocks += filter(None, [_code(grid.title), table, grid.more])
    return [f"### {status_of(result).label} {_code(title_of(result))}", *blocks] if blocks else []


def _cells(grid: Grid) -> list[list[str]]:
    # A column of numbers can hold a stray string, so it is the cell that decides.
    return [[cell if _FIGURE.fullmatch(cell) else _code(cell) for cell in row] for row in grid.rows]


def _table(grid: Grid, headings: list[str], rows: Iterable[list[str]]) -> str:
    alignments = ["--:" if column.numeric else ":--" for column in grid.columns]
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in [headings, alignments, *rows])
    return "\n".join(f"| {line} |" for line in lines)


def _code(text: str) -> str:
    if not text.strip():
        return ""
    ticks = _backticks_around(text, 1)
    padding = " " if text != text.strip("` ") else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def _backticks_around(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
