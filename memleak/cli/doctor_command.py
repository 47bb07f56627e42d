"""`memleak doctor`: prove each probe on this machine."""

from typing import Any

import click

from memleak.cli.options import with_emulator_options
from memleak.cli.outputs import Outputs, with_outputs
from memleak.system.errors import UsageError


@click.command("doctor")
@click.option("--compare", is_flag=True, help="Measure the emulator's error against this machine's GPU.")
@with_emulator_options
@with_outputs
def command(compare: bool, outputs: Outputs, **flags: Any) -> None:
    """Say which probes work here, and test each on a known allocation."""
    from memleak.emulator.choice import emulate_if_asked
    from memleak.settings import load_settings

    if compare:
        from memleak.emulator.comparison import compare_with_card

        if given := [name for name, value in flags.items() if value is not None]:
            raise UsageError(
                f"--compare emulates this machine's GPU, so leave out --{given[0].replace('_', '-')}."
            )
        outputs.finish(list(compare_with_card()))
    emulate_if_asked(load_settings(), flags)

    from memleak.doctor import examine_machine

    outputs.finish(list(examine_machine()))
