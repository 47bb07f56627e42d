"""`memleak watch`: judge a script with no change to it."""

import dataclasses
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from memleak.cli.options import capture_option, snapshot_option, with_settings
from memleak.cli.outputs import Outputs, with_outputs
from memleak.system.errors import UsageError


@click.command("watch", context_settings={"allow_interspersed_args": False})
@click.argument("script", metavar="SCRIPT|COMMAND")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.option("--step-on", metavar="NAME", help="Count calls of this function or module class as steps.")
@click.option("--checkpoints", metavar="DIR", help="Inspect what the script saves here.")
@click.option("--max-time", type=float, metavar="SECONDS", help="Report after this long, and stop the job.")
@with_settings(without=("max_time", "threads", "seed"))
@snapshot_option
@capture_option
@with_outputs
def command(
    script: str,
    arguments: tuple[str, ...],
    is_module: bool,
    step_on: str | None,
    checkpoints: str | None,
    max_time: float | None,
    capture: str | None,
    snapshot: str | None,
    flags: dict[str, Any],
    outputs: Outputs,
) -> None:
    """Run a script or any command as it is, and say whether it leaks.

    Each Python process that imports torch is measured. A step is an optimizer step or, where there is none, a
    request, a forward call or a second. The job is only stopped if --steps or --max-time is given. Options go
    before SCRIPT, and the report goes to standard error.
    """
    from memleak.analysis.limits import refuse_typos, require_measured
    from memleak.analysis.ranks import Outcome, merge
    from memleak.capture.records import Plan, Role
    from memleak.cli.supervising import announce_stop, protecting_files, warn_of_leak
    from memleak.emulator.choice import emulate_if_asked
    from memleak.settings import load_settings
    from memleak.supervisor.exchange import Exchange
    from memleak.supervisor.kept import require_unused
    from memleak.supervisor.supervisor import Supervisor
    from memleak.system.ranks import own_rank, quiet_flight_recorder, rank_environments
    from memleak.system.tasks import Task
    from memleak.targets import command_of

    configured, rank = dataclasses.replace(load_settings(), steps=None), own_rank()
    settings = configured.updated(**flags, max_time=max_time)
    words = None if is_module else command_of([script, *arguments])
    refuse_typos(settings.limits)
    if flags["ranks"] and rank is not None:
        raise UsageError("--ranks starts the ranks itself, so leave it out under torchrun.")
    captures = require_unused(Path(capture), rank) if capture else None
    if emulate_if_asked(configured, flags):
        os.environ.setdefault("MEMLEAK_EMULATOR_ANNOUNCES", "first read")
    saves, dump = (Path(path).absolute() if path else None for path in (checkpoints, snapshot))
    limits = [*flags["limits"]]
    plan = Plan(script, settings, "The script", Role.SCRIPT, step_on, rank, saves, dump, shared_limits=limits)
    typed = [
        *(["--ranks", str(flags["ranks"])] if flags["ranks"] else []),
        *["-m"] * is_module,
        script,
        *arguments,
    ]
    plan = dataclasses.replace(plan, command=shlex.join(typed), is_command=bool(words), counts_requests=True)
    plan = dataclasses.replace(plan, keeps_levels="json" in outputs.paths)
    environment = {} if rank is None else quiet_flight_recorder()
    task = Task("memleak.agent.steps.script_job:run_script", (arguments, is_module), environment)
    task = Task("memleak.agent.steps.command_job:run_command", (words, None)) if words else task

    def report(outcomes: list[Outcome]) -> int:
        results = merge(outcomes, plan)
        if results[0].bad_input:
            raise UsageError(results[0].reason)
        has_not_started = results[0].verdict == "error" and not results[0].counted
        if has_not_started and not words and (misplaced := _own_options(arguments, Path(script))):
            note = f"{misplaced[0]} was passed to {script}. Put memleak's options before the script."
            results[0] = dataclasses.replace(results[0], notes=[*results[0].notes, note])
        results = require_measured(results, plan.shared_limits)
        # A script that raised has printed its traceback itself.
        pairs = zip(results, outcomes, strict=False)
        shown = [
            one if outcome.ending.stack else dataclasses.replace(one, traceback=None)
            for one, outcome in pairs
        ]
        return outputs.write(results, err=True, shown=shown)

    # A report on standard output sends the script's output to standard error.
    with (
        protecting_files(settings) as undo,
        Supervisor(
            Role.SCRIPT, captures=captures, stdout=2 if outputs.takes_stdout else None, undo=undo
        ) as supervisor,
    ):
        supervisor.on_leak, supervisor.on_stop, supervisor.max_time = warn_of_leak, announce_stop, max_time
        exchange = None
        if rank is not None:
            exchange = Exchange(rank, settings.timeout, lambda: supervisor.was_interrupted)
        ranks = rank_environments(flags["ranks"]) if flags["ranks"] else []
        outcomes = supervisor.run(plan, task, ranks, timeout=flags["timeout"])
        sys.exit(exchange.share(outcomes[0], report) if exchange else report(outcomes))


def _own_options(arguments: tuple[str, ...], script: Path) -> list[str]:
    """Return the options of `watch` among the script's arguments, unless it has one of that name itself."""
    own = {name for parameter in command.params for name in parameter.opts if name.startswith("--")}
    source = script.read_bytes() if script.is_file() else b""
    names = (argument.partition("=")[0] for argument in arguments)
    return [name for name in names if name in own and not re.search(rf"['\"]{name}['\"]".encode(), source)]
