"""A result as a notebook shows it: HTML with no script and no style sheet, in the notebook's own theme."""

from html import escape

from memleak.model.results import Result
from memleak.render.details import details_of
from memleak.render.grids import Grid
from memleak.render.text import INDENT, circumstance_lines, detail_lines
from memleak.render.wording import Tone, status_of, title_of

# Each is behind white text, so it reads on a light page and on a dark one.
_HUES: dict[Tone, str] = {
    "good": "#13794f",
    "caught": "#1d5fcc",
    "bad": "#c62a30",
    "unsure": "#8f5b00",
    "quiet": "#636c7b",
}
_LINE = "display: block; padding-left: 15ch; text-indent: -15ch"  # a long one wraps beside its label
_CELL = "padding: 2px 8px; text-align:"
_BADGE = "color: #fff; padding: 1px 8px; border-radius: 5px; margin-right: 4px"


def embed(result: Result) -> str:
    status, details = status_of(result), details_of(result)
    badge = f'<span style="background: {_HUES[status.tone]}; {_BADGE}">{status.label}</span>'
    lines = (str(line).removeprefix(INDENT) for line in (*detail_lines(details), *circumstance_lines(result)))
    text = "".join(f'<span style="{_LINE}">{escape(line)}</span>' for line in lines)
    parts = [
        f'<div style="font-weight: 600">{badge} {escape(title_of(result))}</div>',
        f'<pre style="white-space: pre-wrap; margin: 8px 0">{text}</pre>',
        *map(_table, details.grids),
    ]
    # Without these classes, text between two dollar signs would be set as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _table(grid: Grid) -> str:
    def row(tag: str, cells: tuple[str, ...]) -> str:
        sides = ("right" if column.numeric else "left" for column in grid.columns)
        pairs = zip(cells, sides, strict=True)
        return "".join(f'<{tag} style="{_CELL} {side}">{escape(cell)}</{tag}>' for cell, side in pairs)

    head = row("th", tuple(column.heading for column in grid.columns))
    body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in grid.rows)
    title = f'<div style="font-weight: 600">{escape(grid.title)}</div>'
    table = f'<table style="margin: 4px 0 8px"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return title + table + (f"<div>{escape(grid.more)}</div>" if grid.more else "")
