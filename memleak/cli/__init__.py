"""The `memleak` command. Subcommands are imported on demand, and none imports torch to show its help."""

import atexit
import gc
import sys
import traceback
from importlib import import_module
from typing import Any, NoReturn

import click

from memleak.cli.streams import echo, printing, reserve_standard_descriptors, tell
from memleak.model import __version__
from memleak.system.errors import UsageError, suggest
from memleak.system.garbage import collector_paused

COMMANDS = (
    "list", "run", "watch", "attach", "holders", "gate", "diff", "fit", "emulate", "weights", "inspect",
    "compact", "report", "doctor",
)  # fmt: skip


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        reserve_standard_descriptors()
        try:
            return super().main(*args, **options)
        except Exception:  # Python would exit 1, which means a finding
            echo(traceback.format_exc(), err=True, nl=False)
            _fail("This is an error in memleak itself, so there is no verdict.", 3)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with printing():  # --help and --version
            return super().parse_args(ctx, args)
        raise click.exceptions.Exit

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            raise UsageError(f"Unknown command {cmd_name!r}. {suggest(cmd_name, COMMANDS)}")
        with collector_paused():  # imports make no garbage
            command: click.Command = import_module(f"memleak.cli.{cmd_name}_command").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        atexit.register(gc.freeze)  # the last collections would take a tenth of a second
        try:
            _recover_files()
            return super().invoke(ctx)
        except click.UsageError as error:
            _fail(error.format_message(), 2)
        except UsageError as error:
            _fail(str(error), 2)
        except KeyboardInterrupt:  # click would exit 1, which means a finding
            _fail("Interrupted.", 3)


def _recover_files() -> None:
    from memleak.undo.recovery import recover

    for line in recover():
        tell(line)


def _fail(message: str, code: int) -> NoReturn:
    tell(" ".join(message.strip().splitlines()))
    sys.exit(code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="memleak")
def main() -> None:
    """Find memory leaks, peaks and checkpoint bloat in PyTorch code.

    Exit codes: 0 passed, 1 a finding, 2 bad usage or input, 3 no verdict.
    """
