"""`memleak report`: render a saved result again, or judge captures."""

from pathlib import Path

import click

from memleak.cli.outputs import Outputs, with_outputs


@click.command("report")
@click.argument("saved", metavar="RESULT.json|DIR", type=click.Path(path_type=Path))
@with_outputs
def command(saved: Path, outputs: Outputs) -> None:
    """Show a saved result again, or judge saved samples.

    RESULT.json is a file written by --json or --memleak-json. DIR is a folder written by --capture, whose job
    may still be running. Nothing is measured, and the exit code is that of the results.
    """
    from memleak.model.documents import load_report
    from memleak.supervisor.kept import judge_kept

    report = judge_kept(saved) if saved.is_dir() else load_report(saved)
    outputs.finish(report.results, report.environment)
