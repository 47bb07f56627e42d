"""`memleak attach`: judge a job that is already running."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import click

from memleak.cli.options import is_verbose, with_settings
from memleak.cli.outputs import Outputs, with_outputs
from memleak.model.history import History

_OF_A_NEW_JOB = ("gpu", "gpus", "values", "world_size", "rank", "ranks", "threads", "seed", "write_files")


@click.command("attach")
@click.argument("pid", type=click.IntRange(min=1))
@click.option("--max-time", type=float, metavar="SECONDS", help="Report after this long.")
@click.option("--steps", type=int, metavar="N", help="Report after N measured steps.")
@with_settings(without=("device", "max_time", "steps", "timeout", *_OF_A_NEW_JOB))
@with_outputs
def command(
    pid: int, max_time: float | None, steps: int | None, flags: dict[str, Any], outputs: Outputs
) -> None:
    """Measure a running process as `watch` would, and say whether it leaks.

    It reports on Ctrl-C, or after --max-time or --steps, and the process keeps running. The process must
    be yours, and have memleak installed in its Python.
    """
    from memleak.analysis.limits import refuse_typos, require_measured
    from memleak.capture.records import Plan, Role
    from memleak.cli.supervising import warn_of_leak
    from memleak.settings import load_settings
    from memleak.supervisor.running.attachment import Attachment
    from memleak.supervisor.running.target import find_target

    configured = dataclasses.replace(load_settings(), steps=None, ranks=None, device="auto")
    settings = configured.updated(**flags, max_time=max_time, steps=steps)
    refuse_typos(settings.limits)
    plan = Plan("", settings, "The process", Role.SCRIPT, shared_limits=[*flags["limits"]])
    plan = dataclasses.replace(plan, is_attached=True, counts_requests=True)
    process = find_target(pid)
    with _live_view() as show, Attachment(process, plan, max_time, show) as attachment:
        results = attachment.measure(warn_of_leak)
    outputs.finish(require_measured(results, plan.shared_limits))


@contextlib.contextmanager
def _live_view() -> Iterator[Callable[[int, History | None], None]]:
    if not os.isatty(2) or is_verbose():
        yield lambda step, history: None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from memleak.render.history import history_grid
    from memleak.render.text import grid_lines
    from memleak.render.trends import ASCII_BARS, BARS

    console = Console(stderr=True)
    bars = BARS if console.encoding.startswith("utf") else ASCII_BARS
    with Live(Text("Attaching."), console=console, transient=True, auto_refresh=False) as live:

        def show(step: int, history: History | None) -> None:
            lines = [f"Measured {max(0, step):,} steps. Ctrl-C reports, and leaves the process running."]
            lines += grid_lines(history_grid(history, bars)) if history and history.tracks else []
            live.update(Text("\n".join(lines), no_wrap=True), refresh=True)

        yield show
