"""`memleak diff`: compare two saved results."""

from pathlib import Path

import click

from memleak.cli.options import parse_pairs
from memleak.cli.outputs import Outputs, with_outputs


@click.command("diff")
@click.argument("old", metavar="OLD.json", type=click.Path(path_type=Path))
@click.argument("new", metavar="NEW.json", type=click.Path(path_type=Path))
@click.option("--tolerance", multiple=True, metavar="[METRIC=]MARGIN", help="[default: 5%,4KiB]")
@with_outputs
def command(old: Path, new: Path, tolerance: tuple[str, ...], outputs: Outputs) -> None:
    """Say whether NEW is worse than OLD, and why.

    Both are files written by --json. It names the lines that changed.
    """
    from memleak.analysis.limits import refuse_typos
    from memleak.gate.differences import compare_results
    from memleak.model.documents import load_report
    from memleak.render.paths import Shortener
    from memleak.settings import load_settings

    margins = parse_pairs("tolerance", [item if "=" in item else f"default={item}" for item in tolerance])
    tolerances = load_settings().updated(tolerance=margins).tolerance
    refuse_typos(tolerances)
    before, after = (Shortener().apply(load_report(path)) for path in (old, new))  # 0.1 saved whole paths
    outputs.finish(compare_results(before.results, after.results, tolerances), after.environment)
