"""What the rows ask of a result, and the table that they make."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import click
from environments import ROOT, NotShown, Run, prepare_today
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

FLOAT32 = 4


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise NotShown(otherwise)


def exactly(what: str, measured: object, predicted: object) -> None:
    require(measured == predicted, f"{what}: measured {measured}, but predicted {predicted}.")


def findings(result: dict, kind: str) -> list[dict]:
    return [finding for finding in result["findings"] if finding["kind"] == kind]


def tensor_growth(result: dict) -> dict:
    found = [finding for finding in findings(result, "growth") if finding["resource"] == "tensor"]
    require(len(found) == 1, f"{result['name']} has {len(found)} findings of tensor growth, not one.")
    return found[0]


def clean(run: Run, ranks: int = 1) -> dict:
    """Check that every rank passed, and return the metrics of the first."""
    messages = [finding["message"] for result in run.results for finding in result["findings"]]
    require(not messages, f"{run.results[0]['name']} should be clean. {' '.join(messages)}")
    exactly("Verdicts", [result["verdict"] for result in run.results], ["pass"] * ranks)
    exactly("Exit code", run.exit_code, 0)
    return run.results[0]["metrics"]


def caught(run: Run, kind: str) -> dict:
    """Check that the findings are all of this kind, and return the metrics of the first rank."""
    kinds = {finding["kind"] for result in run.results for finding in result["findings"]}
    exactly(f"Findings of {run.results[0]['name']}", kinds, {kind})
    exactly("Exit code", run.exit_code, 1)
    return run.results[0]["metrics"]


def planted_leak(run: Run, script: str, kept_bytes: int) -> str:
    """Check that every rank finds the one line of an example that appends to a list."""
    caught(run, "growth")
    lines = (ROOT / "upstream/examples" / script).read_text().splitlines()
    (line,) = (number for number, text in enumerate(lines, 1) if ".append(" in text)
    for growth in map(tensor_growth, run.results):
        exactly("Bytes a step", growth["per_step"], kept_bytes)
        sites = [(Path(site["file"]).name, site["line"]) for site in growth["sites"]]
        exactly("First site", sites[:1], [(script, line)])
    return f"{kept_bytes:,} B a step at {script}:{line}"


def show_table(rows: Iterable[tuple[str, Callable[[], str]]]) -> None:
    """Install the releases, check each row, and exit 1 if one does not hold."""
    try:
        prepare_today()
    except (NotShown, OSError) as error:
        raise click.ClickException(str(error)) from None
    table = Table("Library", "Holds", Column("Measured", overflow="fold"), show_lines=True)
    all_hold = True
    for library, check in rows:
        try:
            table.add_row(library, Text("yes", "green"), Text(check()))
        except NotShown as error:
            table.add_row(library, Text("NO", "bold red"), Text(str(error)))
            all_hold = False
    Console().print(table)
    sys.exit(0 if all_hold else 1)
