"""`memleak holders`: list who holds a running process's tensors."""

import click

from memleak.cli.outputs import Outputs, with_outputs


@click.command("holders")
@click.argument("pid", type=click.IntRange(min=1))
@with_outputs
def command(pid: int, outputs: Outputs) -> None:
    """List who holds a running process's tensors, on the host and on each device.

    The process pauses for a moment. It must be yours, and have memleak installed in its Python.
    """
    from memleak.supervisor.running.holding import holders_in

    outputs.finish(holders_in(pid))
