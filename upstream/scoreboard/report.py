"""Writes the scoreboard's two pages and its plot from the recorded peaks."""

import statistics
from dataclasses import dataclass
from pathlib import Path

import jinja2
from environments import ROOT, NotShown
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scoreboard import results, tables
from scoreboard.tables import HERE, Row, Table

from memleak.system.files import replacing, write_text

DOCS = ROOT / "docs"
PAGES = ("scoreboard.md", "scoreboard-rows.md")


@dataclass
class Score:
    """A table, and the emulated peak of each of its rows."""

    table: Table
    peaks: dict[Row, int]

    @property
    def errors(self) -> list[float]:
        return [row.error(peak) for row, peak in self.peaks.items() if row.run.scored]

    @property
    def median(self) -> float:
        return statistics.median(map(abs, self.errors))

    @property
    def worst(self) -> float:
        return max(self.errors, key=abs)

    @property
    def within(self) -> int:
        return sum(abs(error) <= self.table.tolerance for error in self.errors)

    @property
    def misses(self) -> dict[str | None, list[Row]]:
        """The rows that miss the goal, by cause."""
        found: dict[str | None, list[Row]] = {}
        for row, peak in self.peaks.items():
            if self.table.misses(row, peak):
                found.setdefault(row.run.cause, []).append(row)
        return found


def scores() -> list[Score]:
    stored, found = results.read(), []
    for table in map(tables.load, tables.NAMES):
        peaks, rows = stored.get(table.name, {}), table.rows()
        if missing := [row.name for row in rows if row.name not in peaks]:
            raise NotShown(f"The scoreboard was not written. {table.title} has no figure for: {missing[0]}")
        found.append(Score(table, {row: peaks[row.name] for row in rows}))
    return found


def pages(found: list[Score]) -> dict[Path, str]:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["percent"] = lambda share, form=".2f": f"{share * 100:{form}} %"
    return {DOCS / name: templates.get_template(f"{name}.j2").render(scores=found) for name in PAGES}


def plot(found: list[Score]) -> Figure:
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    sizes, errors = figure.subplots(1, 2)
    for score, marker in zip(found, ".s^D", strict=True):
        real = [row.real / 2**30 for row in score.peaks]
        style = {"marker": marker, "alpha": 0.7, "label": score.table.title}
        sizes.scatter(real, [peak / 2**30 for peak in score.peaks.values()], **style)
        errors.scatter(real, [row.error(peak) for row, peak in score.peaks.items()], **style)
    sizes.axline((0, 0), slope=1, color="grey", linewidth=0.7, zorder=0)
    sizes.set(xlabel="Peak on the real card (GiB)", ylabel="Peak on the emulator (GiB)")
    sizes.legend()
    errors.set_yscale("symlog", linthresh=0.001)
    errors.set(xscale="log", xlabel="Peak on the real card (GiB)", ylabel="Error")
    errors.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    errors.grid(axis="y", alpha=0.3)
    return figure


def write() -> None:
    found = scores()
    for path, text in pages(found).items():
        write_text(path, text)
    with replacing(DOCS / "images" / "scoreboard.png") as image:
        plot(found).savefig(image, format="png", dpi=110)
