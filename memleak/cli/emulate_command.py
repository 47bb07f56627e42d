"""`memleak emulate`: run any command on the emulated GPU."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import sys
from dataclasses import replace
from typing import Any

import click

from memleak.capture.records import Role
from memleak.cli.options import WRITE_FILES, with_emulator_options
from memleak.cli.streams import echo
from memleak.system.errors import UsageError


@click.command("emulate", context_settings={"allow_interspersed_args": False})
@click.argument("arguments", metavar="COMMAND...", nargs=-1, type=click.UNPROCESSED)
@with_emulator_options
@click.option("--write-files", **WRITE_FILES)
@click.option("--list", "lists_cards", is_flag=True, help="Show the cards that can be emulated.")
def command(arguments: tuple[str, ...], lists_cards: bool, write_files: bool, **flags: Any) -> None:
    """Run a command on an emulated GPU. Nothing is judged, and its exit code is passed on.

    torch's CUDA allocator is the real one, and values are computed on the CPU. Options go before COMMAND.
    """
    from memleak.cli.supervising import protecting_files
    from memleak.emulator.choice import chosen_emulation
    from memleak.emulator.launch import enter
    from memleak.settings import load_settings
    from memleak.supervisor.supervisor import Supervisor
    from memleak.system.tasks import Task

    if lists_cards:
        _show_cards()
        return
    settings = replace(load_settings(), device="auto")
    emulation = chosen_emulation(settings, flags)
    if emulation is None:
        raise UsageError("Name a card with --gpu. `memleak emulate --list` shows them.")
    if not arguments:
        raise UsageError(f"Name a COMMAND, as in: memleak emulate --gpu {emulation.gpu} python train.py")
    if shutil.which(arguments[0]) is None:
        cause = os.strerror(
            errno.EACCES if os.sep in arguments[0] and os.path.exists(arguments[0]) else errno.ENOENT
        )
        advice = " Put python in front of a script." if arguments[0].endswith(".py") else ""
        raise UsageError(f"Cannot run {arguments[0]}: {cause}.{advice}")
    enter(emulation)
    task = Task("memleak.supervisor.fork_server:execute", (arguments,), {"MEMLEAK_EMULATOR_ANNOUNCES": "all"})
    with (
        protecting_files(settings.updated(write_files=write_files or None)) as undo,
        Supervisor(Role.SCRIPT, captures=None, stdout=None, undo=undo) as supervisor,
    ):
        code, undone = supervisor.run_unmeasured(task)
    for line in undone.lines:
        echo(f"memleak: {line}", err=True)
    if code < 0:  # it ends as the command did
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)


def _show_cards() -> None:
    from memleak.model.cards import CARDS, MIB

    echo(f"{'card':<10} {'MiB':>7}  {'capability':>10}  {'multiprocessors':>15}  product")
    for card in CARDS.values():
        figures = f"{card.capacity // MIB:>7,}  {card.capability:>10}  {card.multiprocessors:>15}"
        echo(f"{card.name:<10} {figures}  {card.product}")
