"""Results as tables of finished text, for any format to lay out."""

from collections.abc import Sequence
from dataclasses import dataclass

from memleak.model.results import Result, Table
from memleak.render import wording
from memleak.render.trends import BARS, result_sparkline
from memleak.render.wording import first_rows, metric_change, metric_label, metric_value
from memleak.system.text import printable

# Each sort of result has a verdict table of its own, known by its first metric. Metric name to heading.
_HEADLINE_METRICS = (
    {"peak_bytes": "peak"},
    {"file_bytes": "file", "tensor_bytes": "used", "wasted_bytes": "wasted"},
    {"reserved_bytes": "reserved", "allocated_bytes": "allocated", "inactive_split_bytes": "split"},
)
_FIT_METRICS = {
    "largest_fit": "largest fit",
    "peak_bytes": "peak",
    "needed_bytes": "needs",
    "card_bytes": "card",
    "fit_runs": "runs",
}


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[str]
    numeric: bool = False


@dataclass(frozen=True)
class Grid:
    columns: list[Column]
    title: str = ""
    more: str = ""  # counts the rows left out

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))


def headline_metrics(result: Result) -> dict[str, str]:
    """Return the metrics that the result's verdict table shows, or none if it has nothing to show."""
    if "fit_runs" in result.metrics:
        return _FIT_METRICS
    if result.steps:
        return _HEADLINE_METRICS[0]
    return next((names for names in _HEADLINE_METRICS if next(iter(names)) in result.metrics), {})


def verdict_grids(results: Sequence[Result], bars: str = BARS) -> list[tuple[Grid, list[Result]]]:
    """Return a table for each sort of result, with the result of each row. Verdict and name come first."""
    usual = next(filter(None, map(headline_metrics, results)), {})
    groups: dict[tuple[tuple[str, str], ...], list[Result]] = {}
    for result in results:
        groups.setdefault(tuple((headline_metrics(result) or usual).items()), []).append(result)
    return [(_verdict_grid(members, dict(metrics), bars), members) for metrics, members in groups.items()]


def _verdict_grid(results: list[Result], metrics: dict[str, str], bars: str) -> Grid:
    first_metric = next(iter(metrics), "")
    verdicts = Column("verdict", [wording.status_of(result).label for result in results])
    names = Column("name", [wording.title_of(result) for result in results])
    optional = [
        Column("device", [wording.device_of(result) for result in results]),
        Column("steps", [f"{result.steps:,}" if result.steps else "" for result in results], numeric=True),
    ]
    figures = [
        one.metrics | {"card_bytes": card_bytes(one)} if "room_bytes" in one.metrics else one.metrics
        for one in results
    ]
    for name, heading in metrics.items():
        optional.append(Column(heading, [_cell(one, name) for one in figures], numeric=True))
        if name == first_metric:
            optional.append(Column("baseline", [_cell(one.baseline, name) for one in results], numeric=True))
    optional.append(Column("change", [metric_change(r, first_metric) for r in results], numeric=True))
    optional.append(Column("trend", [result_sparkline(result, bars) for result in results]))
    return Grid([verdicts, names, *(column for column in optional if any(column.cells))])


def card_bytes(result: Result) -> float:
    """The card that `fit` measured against. Like `needed_bytes`, it includes the headroom."""
    return result.metrics.get("room_bytes", 0) + result.metrics.get("headroom_bytes", 0)


def _cell(metrics: dict[str, float], name: str, *, exact: bool = False) -> str:
    return metric_value(name, metrics[name], exact=exact) if name in metrics else ""


def metrics_grid(result: Result) -> Grid:
    """Return every metric, beside the baseline's if there is one."""
    names = list(result.metrics | result.baseline)
    columns = [Column("metric", [metric_label(name) for name in names])]
    columns.append(Column("value", [_cell(result.metrics, name, exact=True) for name in names], numeric=True))
    if result.baseline:
        columns.append(Column("baseline", [_cell(result.baseline, name) for name in names], numeric=True))
        columns.append(Column("change", [metric_change(result, name) for name in names], numeric=True))
    return Grid(columns)


def table_grid(table: Table) -> Grid:
    """Return the first rows of a supporting table."""
    rows, more = first_rows(table.rows)
    columns = []
    for index, name in enumerate(table.columns):
        values = [row[index] if index < len(row) else "" for row in rows]
        cells = [printable(cell) if isinstance(cell, str) else metric_value(name, cell) for cell in values]
        columns.append(Column(metric_label(name), cells, any(not isinstance(value, str) for value in values)))
    return Grid(columns, printable(table.title), more)
