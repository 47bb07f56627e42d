"""`memleak fit`: say whether a job fits, the largest value that does, and what would make it fit."""

import functools
from typing import Any

import click

from memleak.cli.options import show_output_option, with_settings
from memleak.cli.outputs import Outputs, with_outputs
from memleak.model.units import parse_size
from memleak.system.errors import UsageError

_VARY = "A range to search, LOW..HIGH[:STEP], or a list of choices, A,B,C. Repeatable."
_HEADROOM = (
    "Leave this much for the CUDA context and NCCL.  "
    "[default: 1GiB, plus 1GiB per NCCL communicator; 0 on a real GPU]"
)
_REMEDIES = "Try the usual ways to save memory.  [default: if it does not fit]"
_MAX_TIME = "Time limit for each run that confirms an answer.  [default: 60]"


@click.command("fit", context_settings={"allow_interspersed_args": False})
@click.argument("target")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
@click.option("--vary", multiple=True, metavar="NAME=VALUES", help=_VARY)
@click.option("--gpu", "cards", multiple=True, metavar="CARD[:SIZE]", help="Emulate this card. Repeatable.")
@click.option("--headroom", metavar="SIZE", help=_HEADROOM)
@click.option("--remedies/--no-remedies", default=None, help=_REMEDIES)
@click.option("--max-time", type=float, metavar="SECONDS", help=_MAX_TIME)
@click.option("-m", "is_module", is_flag=True, help="TARGET is a module to run, as with python -m.")
@click.option("--step-on", metavar="NAME", help="Count calls of this function or module class as steps.")
@click.option("--steps", type=int, metavar="N", help="Measured steps in a short run.  [default: 3]")
@click.option("--warmup", type=int, metavar="N", help="Steps before those.  [default: 1]")
@with_settings(without=("gpu", "steps", "warmup", "max_time", "tolerate", "ignore", "strict", "breakdown"))
@show_output_option
@with_outputs
def command(
    target: str,
    arguments: tuple[str, ...],
    vary: tuple[str, ...],
    cards: tuple[str, ...],
    headroom: str | None,
    remedies: bool | None,
    max_time: float | None,
    is_module: bool,
    step_on: str | None,
    steps: int | None,
    warmup: int | None,
    flags: dict[str, Any],
    show_output: bool,
    outputs: Outputs,
) -> None:
    """Say whether a job fits a card, and if not, what would make it fit.

    TARGET is a script, a command, or a workload such as train.py:train. With --vary, it finds the largest
    batch size, or any other integer, that fits. A script or command gets the value in place of {NAME} in its
    ARGS, and a workload as the argument NAME. Options go before TARGET.
    """
    from memleak.analysis.limits import refuse_typos
    from memleak.cli.supervising import protecting_files, supervising_workloads
    from memleak.fit.fitter import Fitter
    from memleak.fit.knobs import parse_knobs
    from memleak.fit.target import Target
    from memleak.settings import load_settings

    try:
        room = None if headroom is None else int(parse_size(headroom))
    except UsageError as error:
        raise UsageError(f"Bad headroom: {error}") from None
    configured, flags = load_settings(), flags | {"steps": steps, "warmup": warmup, "max_time": max_time}
    refuse_typos(flags["limits"])
    chosen = Target(target, arguments, is_module, parse_knobs(vary), step_on)
    chosen.validate()
    with protecting_files(configured.updated(**flags), always=True) as undo:
        supervising = functools.partial(
            supervising_workloads, show_output=show_output, capture=None, undo=undo, logs_progress=True
        )
        results = Fitter(chosen, configured, flags, remedies, supervising).fit(cards, room)
    outputs.finish(results)
