"""The magic itself. torch is imported by the first cell that it measures."""

import re
import shlex
from dataclasses import replace
from typing import Any

import click
from IPython.core.error import UsageError as MagicError
from IPython.display import display

import memleak.render.notebook  # noqa: F401  # so that a result displays itself
from memleak.emulator.choice import require_configured_gpu
from memleak.model.results import RETAINED
from memleak.notebook.cell import cell_number, compile_cell
from memleak.settings import Settings, load_settings
from memleak.system.errors import UsageError, suggest

_METRICS = ("peak_bytes", RETAINED)
_HELP = """Measure a cell: its peak of tensor bytes, and what it leaves behind under which name.

%%memleak [--device auto|cpu|cuda[:N]] [--limit peak_bytes=SIZE] [--limit retained_bytes=SIZE] [NAME]

NAME is a variable to put the Result in.
"""
_OPTIONS = [click.Option(["--device"]), click.Option(["--limit"], multiple=True)]
_LINE = click.Command("%%memleak", params=[*_OPTIONS, click.Argument(["name"], required=False)])


def register(shell: Any) -> None:
    def magic(line: str, cell: str) -> object:
        __tracebackhide__ = True
        from memleak.notebook.measurement import CellMeasurement

        try:
            settings, variable = _parse(line)
            measurement = CellMeasurement(f"In[{cell_number(shell)}]", settings)
        except (UsageError, click.UsageError) as error:
            problem = error.format_message() if isinstance(error, click.UsageError) else error
            raise MagicError(f"%%memleak: {problem}") from None
        try:
            run = compile_cell(shell, cell)
        except SyntaxError as error:
            if re.search(r"'(await|async \w+)' outside", error.msg):
                raise MagicError("%%memleak cannot measure a cell that awaits at its top level.") from None
            raise error.with_traceback(None) from None

        def report() -> None:
            shell.events.unregister("post_execute", report)
            result = measurement.result()
            if variable:
                shell.user_ns[variable] = result
            display(result)

        try:
            return measurement.run(run)
        finally:  # IPython stores the value or the error only once this has returned
            shell.events.register("post_execute", report)

    magic.__doc__ = _HELP
    shell.register_magic_function(magic, "cell", "memleak")


def _parse(line: str) -> tuple[Settings, str | None]:
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        raise UsageError(f"{error}.") from None
    given = _LINE.make_context("%%memleak", words, help_option_names=[]).params
    limits = {}
    for metric, separator, size in (item.partition("=") for item in given["limit"]):
        if not separator:
            raise UsageError(f"--limit takes METRIC=SIZE, not {metric!r}.")
        if metric not in _METRICS:
            raise UsageError(f"A cell has no metric {metric!r}. {suggest(metric, _METRICS)}")
        limits[metric] = size
    if given["name"] and not given["name"].isidentifier():
        raise UsageError(f"{given['name']!r} cannot be the name of a variable for the result.")
    # The project's limits are for its workloads, not for each cell.
    settings = replace(load_settings(), limits={}).updated(device=given["device"], limits=limits)
    require_configured_gpu(settings)
    return settings, given["name"]
