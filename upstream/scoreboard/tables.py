"""The tables that other people measured on real cards, as `published/` has them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cattrs
import tomli

HERE = Path(__file__).parent
NAMES = ("liger", "peft", "torchtune", "torchtitan")
UNITS = {"B": 1, "GiB": 2**30}


@dataclass
class Run:
    """One entry of a file: a row, or a row for each value of the setting that `varies`."""

    name: str
    real: Any  # a figure, or one for each value
    settings: dict[str, Any] = field(default_factory=dict)
    varies: str | None = None
    card: str | None = None
    world_size: int | None = None
    ranks: tuple[int, ...] = (0,)  # the figure is the largest of theirs
    cause: str | None = None  # a key of the table's causes, for the rows that miss
    scored: bool = True
    quick: bool = False


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    card: str
    settings: dict[str, Any]
    real: int
    run: Run

    def error(self, emulated: int) -> float:
        return emulated / self.real - 1


@dataclass
class Table:
    name: str
    title: str
    source: str
    method: str  # Markdown, for the scoreboard
    program: str
    unit: str
    tolerance: float
    runs: list[Run]
    card: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    cumulative: bool = False  # a run keeps the settings of those before it
    rows_share_a_process: bool = False
    torch: str | None = None
    requirements: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    weights: str | None = None  # the config of a model whose weights the program loads
    causes: dict[str, str] = field(default_factory=dict)

    def rows(self) -> list[Row]:
        rows, settings = [], self.settings
        for run in self.runs:
            settings = (settings if self.cumulative else self.settings) | run.settings
            card = run.card or self.card
            for value, real in run.real.items() if run.varies else [(None, run.real)]:
                name = f"{run.name}, {card}, {run.varies}={value}" if run.varies else run.name
                varied = {run.varies: int(value)} if run.varies else {}
                rows.append(Row(name, card, settings | varied, round(real * UNITS[self.unit]), run))
        return rows

    def misses(self, row: Row, emulated: int) -> bool:
        return abs(row.error(emulated)) > self.tolerance


def load(name: str) -> Table:
    content = tomli.loads((HERE / "published" / f"{name}.toml").read_text(encoding="utf-8"))
    return cattrs.Converter(forbid_extra_keys=True).structure(content | {"name": name}, Table)
