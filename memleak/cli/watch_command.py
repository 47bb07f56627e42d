"""`memleak watch`: judge a script with no change to it."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from memleak.cli.options import as_arguments, snapshot_option, with_settings
from memleak.cli.outputs import Outputs, with_outputs
from memleak.model.errors import UsageError
from memleak.model.files import require_writable, write_text

if TYPE_CHECKING:
    from memleak.model.results import Result
    from memleak.watching.attendance import Request
    from memleak.watching.merging import Account


@click.command("watch", context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.option("--step-on", metavar="NAME", help="Count calls of this function or module class as steps.")
@click.option("--checkpoints", metavar="DIR", help="Inspect what the script saves here.")
@click.option("--accounts", hidden=True)  # where a rank that --ranks started leaves its result
@with_settings(without=("max_time", "threads", "seed"))
@snapshot_option
@with_outputs
def command(
    script: str,
    arguments: tuple[str, ...],
    is_module: bool,
    step_on: str | None,
    checkpoints: str | None,
    accounts: str | None,
    snapshot: str | None,
    flags: dict[str, Any],
    outputs: Outputs,
) -> None:
    """Run a script as it is, and say whether it leaks.

    A step is an optimizer step or, where there is none, a forward call. The script is never stopped unless
    --steps is given. Options go before SCRIPT, and the report goes to standard error.
    """
    import dataclasses

    from memleak.analysis.limits import refuse_typos, require_measured
    from memleak.emulator.choice import emulate_if_asked
    from memleak.emulator.labels import with_card
    from memleak.settings import load_settings
    from memleak.watching.attendance import Request
    from memleak.watching.merging import own_rank
    from memleak.watching.script import locate

    configured = dataclasses.replace(load_settings(), steps=None)
    settings = configured.updated(**flags)
    refuse_typos(settings.limits)
    if snapshot:
        require_writable(Path(snapshot))
    if flags["ranks"] and own_rank() is not None:
        raise UsageError("--ranks starts the ranks itself, so leave it out under torchrun.")
    located = locate(script, arguments, is_module=is_module)
    if emulate_if_asked(configured, flags):
        os.environ.setdefault("MEMLEAK_EMULATOR_ANNOUNCES", "first read")
    # The script may change the working folder.
    outputs = Outputs({k: v if v == "-" else os.path.abspath(v) for k, v in outputs.paths.items()})
    restore_streams = _lend_streams(outputs.takes_stdout)

    def report(results: "list[Result]") -> int:
        restore_streams()
        labelled = list(map(with_card, results))
        return outputs.write(require_measured(labelled, flags["limits"]), terminal=sys.stderr)

    if flags["ranks"]:
        from memleak.watching.launching import watch_ranks

        own = {"step_on": step_on, "checkpoints": checkpoints, "snapshot": snapshot}
        passed = as_arguments(flags | own | {"ranks": None}) + ["-m"] * is_module
        sys.exit(report(watch_ranks(located.label, flags["ranks"], passed, [script, *arguments])))
    folder, snapshot_path = (Path(path).absolute() if path else None for path in (checkpoints, snapshot))
    _attend(Request(located, settings, step_on, folder, snapshot_path, flags["timeout"]), report, accounts)


def _lend_streams(keep_stdout: bool) -> Callable[[], None]:
    """Return what gives the streams back. A report on stdout sends the script's output to stderr."""
    streams, saved = (sys.stdout, sys.stderr), os.dup(1)
    if keep_stdout:
        os.dup2(2, 1)

    def restore() -> None:
        for stream in (sys.stdout, sys.stderr, *streams):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        sys.stdout, sys.stderr = (os.fdopen(os.dup(fd), "w", buffering=1) for fd in (saved, 2))

    return restore


def _attend(request: "Request", report: "Callable[[list[Result]], int]", accounts: str | None) -> NoReturn:
    from memleak.watching.attendance import Attendance
    from memleak.watching.merging import StoreExchange, own_rank

    rank = own_rank()
    exchange = StoreExchange(rank, request.settings.timeout) if rank is not None and not accounts else None
    if accounts:
        Path(accounts, f"{rank}.pid").write_text(str(os.getpid()))

    def deliver(account: "Account") -> int:
        if accounts:
            write_text(Path(accounts, f"{rank}.json"), account.dumps())
            return 0 if account.state == "done" else 3
        if exchange is None:
            return report([account.result])
        exchange.publish(account)
        if rank == 0:
            code = report(exchange.gather(request.script.label, lambda: attendance.was_terminated))
            exchange.announce_exit_code(code)
            return code
        # A rank that failed leaves at once, which frees the others from their collectives.
        return exchange.await_exit_code(lambda: attendance.was_terminated) if account.state == "done" else 3

    def on_hang(account: "Account") -> NoReturn:
        import psutil

        code = deliver(account)
        sys.stdout.flush()
        time.sleep(1.5 * (rank is not None))  # the other ranks' clocks are about to run out too
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
        os._exit(code)

    def on_attach() -> None:
        if rank is not None:
            from memleak.runner.ranks import quiet_flight_recorder

            quiet_flight_recorder()
        if exchange:
            exchange.connect()

    attendance = Attendance(request, on_attach, on_hang)
    sys.exit(deliver(attendance.run()))
