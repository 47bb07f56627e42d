"""JUnit XML, with one test case for each result."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from memleak.model.results import Report, Result
from memleak.render.details import details_of
from memleak.render.text import describe
from memleak.render.wording import environment_of, split_variant, status_of, title_of
from memleak.system.text import printable

_COUNTERS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(report: Report) -> str:
    cases = [_case(result) for result in report.results]
    counts = {name: sum(case.find(tag) is not None for case in cases) for name, tag in _COUNTERS.items()}
    attributes = {"name": "memleak", "tests": str(len(cases))} | {k: str(n) for k, n in counts.items()}
    root = Element("testsuites", {name: value for name, value in attributes.items() if name != "skipped"})
    suite = SubElement(root, "testsuite", attributes)
    _add_properties(suite, environment_of(report))
    for result in report.results:  # xunit2 allows no properties on a case
        _add_properties(suite, {f"{title_of(result)}::{key}": one for key, one in _figures(result).items()})
    suite.extend(cases)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _outcome(result: Result) -> str | None:
    if result.verdict in ("pass", "fail"):
        return None if result.ok else "failure"
    # CI servers show a skip as harmless, and an inconclusive run is not.
    return "skipped" if result.verdict == "skipped" else "error"


def _figures(result: Result) -> dict[str, object]:
    run = {"verdict": result.verdict, "device": result.device, "probe": result.probe, "steps": result.steps}
    if result.emulated:
        run |= {"emulated": "true", "values": result.values}
    run["gpu"] = result.gpu
    baseline = {f"baseline.{name}": value for name, value in result.baseline.items()}
    return {**{name: value for name, value in run.items() if value}, **result.metrics, **baseline}


def _case(result: Result) -> Element:
    case = Element("testcase", classname=split_variant(result.name)[0], name=title_of(result))
    details, status = details_of(result), status_of(result)
    if outcome := _outcome(result):
        message = " ".join(statement.lines[0] for statement in details.statements) or status.counted_as
        SubElement(case, outcome, message=message, type=status.label.lower()).text = describe(result)
    elif details:
        SubElement(case, "system-out").text = describe(result)
    return case


def _add_properties(parent: Element, values: Mapping[str, object]) -> None:
    for name, value in values.items():
        properties = parent[0] if len(parent) else SubElement(parent, "properties")
        SubElement(properties, "property", name=printable(name), value=printable(str(value)))
