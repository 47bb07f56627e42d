"""`memleak fit`: find the largest value of a parameter that fits."""

import functools
from typing import Any

import click

from memleak.cli.options import show_output_option, with_settings
from memleak.cli.outputs import Outputs, with_outputs
from memleak.model.units import parse_size
from memleak.system.errors import UsageError

_HEADROOM = "Leave this much for the CUDA context and libraries.  [default: 1GiB if emulated, else 0]"


@click.command("fit", context_settings={"allow_interspersed_args": False})
@click.argument("target")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
@click.option("--vary", multiple=True, metavar="NAME=LOW..HIGH[:STEP]", help="The parameter and its range.")
@click.option("--gpu", "cards", multiple=True, metavar="CARD[:SIZE]", help="Emulate this card. Repeatable.")
@click.option("--headroom", metavar="SIZE", help=_HEADROOM)
@click.option("-m", "is_module", is_flag=True, help="TARGET is a module to run, as with python -m.")
@click.option("--step-on", metavar="NAME", help="Count calls of this function or module class as steps.")
@click.option("--steps", type=int, metavar="N", help="Measured steps in each run.  [default: 3]")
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
    is_module: bool,
    step_on: str | None,
    steps: int | None,
    warmup: int | None,
    flags: dict[str, Any],
    show_output: bool,
    outputs: Outputs,
) -> None:
    """Find the largest batch size, or any other integer, that fits.

    TARGET is a workload such as train.py:train, which is given NAME as an argument, or a script with {NAME}
    in its ARGS. It is run until one value fits and the next does not. Options go before TARGET.
    """
    from memleak.analysis.limits import refuse_typos
    from memleak.cli.supervising import protecting_files, supervising_workloads
    from memleak.fit.fitter import Fitter
    from memleak.fit.span import parse_span
    from memleak.fit.target import Target
    from memleak.settings import load_settings

    if len(vary) != 1:
        raise UsageError("Give one --vary before TARGET, such as --vary batch_size=1..512.")
    try:
        room = None if headroom is None else int(parse_size(headroom))
    except UsageError as error:
        raise UsageError(f"Bad headroom: {error}") from None
    configured, flags = load_settings(), flags | {"steps": steps, "warmup": warmup}
    refuse_typos(flags["limits"])
    chosen = Target(target, arguments, is_module, parse_span(vary[0]), step_on)
    chosen.validate()
    with protecting_files(configured.updated(**flags), always=True) as undo:
        supervising = functools.partial(
            supervising_workloads, show_output=show_output, capture=None, undo=undo
        )
        results = Fitter(chosen, configured, flags, supervising).fit(cards, room)
    outputs.finish(results)
