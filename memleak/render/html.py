"""One HTML page that needs no network: the styles, the charts and their read-out are all inside it."""

from dataclasses import dataclass

import jinja2

from memleak.model.results import Report, Result
from memleak.model.units import format_bytes
from memleak.render import peaks, timeline, wording
from memleak.render.bars import BarChart, bar_charts, choice_bars
from memleak.render.charts import Chart, Variant, step_charts, variants_of
from memleak.render.details import details_of
from memleak.render.grids import metrics_grid, verdict_grids
from memleak.render.history import history_charts
from memleak.render.strokes import strokes_of
from memleak.system.text import printable


@dataclass(frozen=True)
class _Workload:
    title: str
    variants: list[Variant]
    charts: list[Chart]
    bar_charts: list[BarChart]


def render(report: Report) -> str:
    workloads = _workloads(report.results)
    anchors = _anchors(workloads)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("memleak.render", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    helpers = (
        format_bytes,
        history_charts,
        peaks.module_tree,
        peaks.line_grid,
        peaks.share_of,
        strokes_of,
        timeline.drawing_of,
        timeline.legend_of,
    )
    templates.globals.update({helper.__name__: helper for helper in helpers})
    return templates.get_template("page.html.j2").render(
        tally=wording.tally(report.results),
        caveats=wording.caveats(report.results),
        environment=wording.environment_of(report),
        verdicts=verdict_grids(report.results),
        choices=choice_bars(report.results),
        workloads=workloads,
        anchor_of=lambda result: anchors[id(result)],
        status_of=wording.status_of,
        details_of=details_of,
        metrics_grid=metrics_grid,
    )


def _anchors(workloads: list[_Workload]) -> dict[int, str]:
    """Where the link to each result goes, by its `id`. One that has a section to itself gets all of it."""
    return {
        id(variant.result): f"workload-{number}" + (f"-{place}" if len(workload.variants) > 1 else "")
        for number, workload in enumerate(workloads, start=1)
        for place, variant in enumerate(workload.variants, start=1)
    }


def _workloads(results: list[Result]) -> list[_Workload]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(wording.split_variant(result.name)[0], []).append(result)
    workloads = []
    for shared_name, members in groups.items():
        names = {printable(result.name) for result in members}
        variants = variants_of(members)
        title = names.pop() if len(names) == 1 else shared_name
        charts = step_charts(variants, len(members) / len(results))
        workloads.append(_Workload(title, variants, charts, bar_charts(variants)))
    return workloads
