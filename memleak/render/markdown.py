"""GitHub-flavoured Markdown, for a pull request or a step summary.

Text from users goes in code spans and fences. Backslashes would not do: GitHub still turns an escaped
`@name` into a mention and `#1` into a link.
"""

import re
from collections.abc import Iterable, Sequence

from memleak.model.results import Report, Result
from memleak.render.details import details_of
from memleak.render.grids import Grid, metrics_grid, verdict_grids
from memleak.render.text import INDENT, detail_lines
from memleak.render.wording import Tone, caveats, environment_of, status_of, tally, title_of

_ICONS: dict[Tone, str] = {"good": "✅", "caught": "🎯", "bad": "❌", "unsure": "⚠️", "quiet": "⏭️"}
_FIGURE = re.compile(r"[-+\d][-+\d.,% ()eKMGTiB]*|[▁-█]+|same")


def render(report: Report) -> str:
    counts = tally(report.results)
    blocks = [f"## {_ICONS[counts[0][0].tone]} memleak: {', '.join(phrase for _, phrase in counts)}"]
    blocks += [_verdicts(grid, members) for grid, members in verdict_grids(report.results)]
    blocks += [caveat.replace("*", r"\*") for caveat in caveats(report.results)]
    blocks += [block for result in report.results if not result.ok for block in _details(result)]
    if expected := [block for result in report.results if result.ok for block in _details(result)]:
        blocks += ["<details><summary>Results that went as expected</summary>", *expected, "</details>"]
    if environment := environment_of(report):
        blocks.append(" · ".join(_code(f"{name} {value}") for name, value in environment.items()))
    return "\n\n".join(blocks) + "\n"


def _verdicts(grid: Grid, results: Sequence[Result]) -> str:
    rows = _cells(grid)
    for row, result, verdict in zip(rows, results, grid.columns[0].cells, strict=True):
        row[0] = f"{_ICONS[status_of(result).tone]} {verdict}"
    return _table(grid, [column.heading for column in grid.columns], rows)


def _details(result: Result) -> list[str]:
    details = details_of(result, with_metrics=True)
    blocks = []
    if lines := "\n".join(str(line).removeprefix(INDENT) for line in detail_lines(details)):
        fence = _backticks_around(lines, 3)
        blocks.append(f"{fence}text\n{lines}\n{fence}")
    for grid in [*([metrics_grid(result)] if result.baseline else []), *details.grids]:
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
