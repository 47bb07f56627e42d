"""`memleak report`: render a saved result again."""

from pathlib import Path

import click

from memleak.cli.outputs import Outputs, with_outputs
from memleak.model.errors import UsageError


@click.command("report")
@click.argument("saved", metavar="RESULT.json", type=click.Path(path_type=Path))
@with_outputs
def command(saved: Path, outputs: Outputs) -> None:
    """Render a saved result again.

    RESULT.json is a file written by --json or --memleak-json. Nothing is measured, and the exit code is
    the one that the saved results add up to.
    """
    from memleak.model.documents import load_report

    for name, path in outputs.paths.items():
        if path != "-" and Path(path).resolve() == saved.resolve():
            raise UsageError(f"--{name} would overwrite {saved}, the result that it is made from.")
    report = load_report(saved)
    outputs.finish(report.results, report.environment)
