"""`memleak compact`: write a checkpoint again without its bloat."""

from pathlib import Path

import click

from memleak.cli.outputs import Outputs, with_outputs


@click.command("compact")
@click.argument("source", metavar="IN")
@click.argument("target", metavar="OUT")
@with_outputs
def command(source: str, target: str, outputs: Outputs) -> None:
    """Rewrite a checkpoint without its unused bytes.

    IN is a file or a folder. It is never changed, and none of its code is run. OUT appears only once it
    is complete and verified.
    """
    from memleak.checkpoints.publishing import compact_path
    from memleak.settings import load_settings

    outputs.finish(compact_path(Path(source), Path(target), load_settings()))
