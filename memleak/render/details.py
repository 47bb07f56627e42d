"""What there is to say about one result, as finished text for any format to lay out."""

from dataclasses import dataclass, replace

from memleak.model.results import COUNTED_RESOURCES, FORESEEABLE_STEPS, RETAINED, Finding, Result
from memleak.model.site import Site
from memleak.render import peaks, wording
from memleak.render.grids import Grid, headline_metrics, metrics_grid, table_grid
from memleak.render.history import LONG_SECONDS, history_grid
from memleak.render.remedies import describe_plan, remedies_grid
from memleak.render.trends import BARS, series_at_fault, sparkline
from memleak.render.wording import (
    first_rows,
    metric_change,
    metric_label,
    metric_value,
    printable_lines,
    short_path,
)
from memleak.system.text import printable

# A graph's first line may be the one that stores it, which allocates nothing.
_SITE_VERBS = {
    "fd": "opened",
    "thread": "started",
    "process": "started",
    "copied": "copied",
    "graph": "grows",
}
_HOLDER_LABELS = {"checkpoint_bloat": "worst keys", "out_of_memory": "held by"}


@dataclass(frozen=True)
class Item:
    """One row of evidence. Sites have all four parts; other rows have `text` alone."""

    text: str
    amount: str = ""
    source: str = ""
    via: str = ""


@dataclass(frozen=True)
class Fact:
    """Evidence under a label such as `allocated at`."""

    label: str
    items: list[Item]
    more: str = ""  # counts the items left out
    is_code: bool = False


@dataclass(frozen=True)
class Statement:
    """A finding, or the reason for there being no verdict."""

    lines: list[str]
    facts: list[Fact]
    sparkline: str = ""


@dataclass(frozen=True)
class Details:
    statements: list[Statement]
    traceback: list[str]
    remarks: list[Fact]
    grids: list[Grid]

    def __bool__(self) -> bool:
        return bool(self.statements or self.traceback or self.remarks or self.grids)


def details_of(
    result: Result,
    bars: str = BARS,
    *,
    with_metrics: bool = False,
    draws_peak: bool = False,
    with_output: bool = False,
) -> Details:
    """Explain a result. `with_metrics` is for formats that have no table of metrics."""
    statements = [Statement([line], []) for line in _unmet_expectations(result)]
    for index, finding in enumerate(result.findings):
        is_repeat = bool(index) and finding.sites == result.findings[index - 1].sites
        shape = sparkline(series_at_fault(result, finding), bars)
        facts = [*_moved_with(finding, result), *_evidence(finding, is_repeat, not result.has_run_out)]
        statements.append(Statement(printable_lines(finding.message), facts, shape))
    if result.reason:
        statements.append(Statement(printable_lines(result.reason), []))
    remarks = _untabled_metrics(result) if with_metrics else []
    remarks += [_prose("plan", text) for text in [describe_plan(result)] if text]
    remarks += [_prose("note", note) for note in result.notes]
    if with_output and result.output:
        remarks.append(_prose("note", f"Its last output:\n{result.output}"))
    traceback = printable_lines(result.traceback) if result.traceback else []
    grids = [table_grid(table) for table in result.tables if table.rows and table.columns]
    grids += [remedies_grid(result)] if result.remedies else []
    if result.history and result.history.seconds >= LONG_SECONDS and not draws_peak:
        grids.append(history_grid(result.history, bars))
    if has_regressed(result) and not draws_peak:  # the views of one peak would not show what changed
        compared = {name: value for name, value in result.metrics.items() if name in result.baseline}
        grids.append(replace(metrics_grid(replace(result, metrics=compared)), title="Against the baseline"))
    elif breakdown := result.breakdown:
        remarks.append(_prose("breakdown", peaks.sentence_of(breakdown)))
        remarks += [_prose("reserved", text) for text in [peaks.reserved_of(breakdown)] if text]
        remarks += [_prose("advice", text) for text in peaks.advice_of(breakdown)]
        views = () if draws_peak else (peaks.category_grid, peaks.module_grid, peaks.line_grid)
        grids += [grid for view in views if (grid := view(breakdown)).rows]
    return Details(statements, traceback, remarks, grids)


def has_regressed(result: Result) -> bool:
    return bool(result.baseline) and any(one.kind == "regression" for one in result.findings)


def _unmet_expectations(result: Result) -> list[str]:
    if result.ok or result.verdict not in ("pass", "fail"):
        return []
    absent = [wanted for wanted in result.expected if not any(f.matches(wanted) for f in result.findings)]
    extra = [f for f in result.findings if not any(f.matches(wanted) for wanted in result.expected)]
    lines = [f"Expected a {printable(wanted)} finding, which did not appear." for wanted in absent]
    if result.expected and extra:
        names = dict.fromkeys(":".join(filter(None, (f.kind, f.metric or f.resource))) for f in extra)
        lines.append(printable(f"Found {', '.join(names)}, but expected only {', '.join(result.expected)}."))
    if not lines and wording.status_of(result) is wording.MISSED:
        lines.append("An expected finding did not appear.")
    return lines


def _moved_with(finding: Finding, result: Result) -> list[Fact]:
    changes = (f"{metric_label(name)} {metric_change(result, name)}" for name in finding.moved_with)
    return [_prose("rose with it", ", ".join(changes))] if finding.moved_with else []


def _evidence(finding: Finding, is_repeat: bool, is_ahead: bool) -> list[Fact]:
    """One line often breaks several limits. A finding that `is_repeat` has the sites of the one before.

    The time until memory runs out is shown only while that `is_ahead`.
    """
    facts = []
    if finding.sites:
        sites, more = first_rows(finding.sites)
        verb = _SITE_VERBS.get(finding.resource or "", "allocated")
        if finding.kind == "out_of_memory":
            verb = "requested" if finding.value else "it was"
        is_peak = finding.kind in ("limit", "regression") and finding.metric != RETAINED
        label = "added at" if finding.sites_show_change else "at the peak" if is_peak else f"{verb} at"
        span = (
            f"growth over {steps:,} traced step{'s' * (steps > 1)}" if (steps := finding.sites_steps) else ""
        )
        more = "; ".join(filter(None, [more, span]))
        listed = Fact(label, [_site(site, finding) for site in sites], more, is_code=True)
        facts.append(_prose(label, "the same lines") if is_repeat and len(sites) > 1 else listed)
    if finding.retainers:
        retainers, more = first_rows(finding.retainers)
        label = _HOLDER_LABELS.get(finding.kind, "kept alive by")
        moment = f"as of step {finding.retainers_step:,}" if finding.retainers_step else ""
        more = "; ".join(filter(None, [more, moment]))
        facts.append(Fact(label, [Item(printable(path)) for path in retainers], more, is_code=True))
    if finding.steps_until_full is not None and finding.steps_until_full < FORESEEABLE_STEPS and is_ahead:
        rounded = int(float(f"{finding.steps_until_full:.3g}"))  # it is only an extrapolation
        left = "1 step" if rounded == 1 else f"{rounded:,} steps"
        label = "out of room" if finding.resource in (*COUNTED_RESOURCES, "checkpoint") else "out of memory"
        facts.append(_prose(label, f"in about {left}"))
    if finding.hint:
        facts.append(_prose("hint", finding.hint))
    return facts


def _site(site: Site, finding: Finding) -> Item:
    amount = metric_value("count" if finding.resource in COUNTED_RESOURCES else "site_bytes", site.bytes)
    amount = f"+{amount}" if finding.sites_show_change else amount
    place, source = f"{short_path(site.file)}:{site.line}", printable(site.source.strip().expandtabs(4))
    return Item(place, amount if site.bytes else "", source, printable(site.via))


def _prose(label: str, text: str) -> Fact:
    return Fact(label, [Item(line) for line in printable_lines(text)])


def _untabled_metrics(result: Result) -> list[Fact]:
    """Results without steps, such as a snapshot's, have little to tell but their metrics."""
    names = [] if result.steps else [name for name in result.metrics if name not in headline_metrics(result)]
    return [_prose("measured", list_metrics(result, names))] if names else []


def list_metrics(result: Result, names: list[str]) -> str:
    return ", ".join(f"{metric_label(name)} {metric_value(name, result.metrics[name])}" for name in names)
