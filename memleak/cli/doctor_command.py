"""`memleak doctor`: prove each probe on this machine."""

import click

from memleak.cli.outputs import Outputs, with_outputs


@click.command("doctor")
@with_outputs
def command(outputs: Outputs) -> None:
    """Say which probes work here, and prove each on a known allocation."""
    from memleak.doctor import examine_machine

    outputs.finish(list(examine_machine()))
