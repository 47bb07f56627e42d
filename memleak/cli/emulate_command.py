"""`memleak emulate`: run any command on the emulated GPU."""

import os
import signal
from dataclasses import replace
from typing import Any

import click

from memleak.cli.options import with_emulator_options
from memleak.model.errors import UsageError


@click.command("emulate", context_settings={"allow_interspersed_args": False})
@click.argument("arguments", metavar="COMMAND...", nargs=-1, type=click.UNPROCESSED)
@with_emulator_options
@click.option("--list", "lists_cards", is_flag=True, help="Show the cards that can be emulated.")
def command(arguments: tuple[str, ...], lists_cards: bool, **flags: Any) -> None:
    """Run a command on an emulated GPU. Nothing is judged, and its exit code is passed on.

    torch's CUDA allocator is the real one, and values are computed on the CPU. Options go before COMMAND.
    """
    from memleak.emulator.choice import chosen_emulation
    from memleak.emulator.launch import environment_for
    from memleak.settings import load_settings

    if lists_cards:
        _show_cards()
        return
    emulation = chosen_emulation(replace(load_settings(), device="auto"), flags)
    if emulation is None:
        raise UsageError("Name a card with --gpu. `memleak emulate --list` shows them.")
    if not arguments:
        raise UsageError(f"Name a COMMAND, as in: memleak emulate --gpu {emulation.gpu} python train.py")
    environment = environment_for(emulation, os.environ) | {"MEMLEAK_EMULATOR_ANNOUNCES": "all"}
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(arguments[0], arguments, environment)
    except OSError as error:
        advice = " Put python in front of a script." if arguments[0].endswith(".py") else ""
        raise UsageError(f"Cannot run {arguments[0]}: {error.strerror}.{advice}") from None


def _show_cards() -> None:
    from memleak.devices.cards import CARDS, MIB

    click.echo(f"{'card':<10} {'MiB':>7}  {'capability':>10}  {'multiprocessors':>15}  product")
    for card in CARDS.values():
        figures = f"{card.capacity // MIB:>7,}  {card.capability:>10}  {card.multiprocessors:>15}"
        click.echo(f"{card.name:<10} {figures}  {card.product}")
