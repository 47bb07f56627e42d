"""A supervisor as the commands use it: with a progress bar, and with SIGTERM treated as Ctrl-C."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator

from memleak.runner.jobs import Job
from memleak.runner.supervisor import Supervisor


@contextlib.contextmanager
def supervising(*, show_output: bool) -> Iterator[Supervisor]:
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    has_bar = sys.stderr.isatty() and not show_output
    try:
        with (
            _progress_bar() if has_bar else contextlib.nullcontext() as on_progress,
            Supervisor(show_output=show_output, on_progress=on_progress) as supervisor,
        ):
            yield supervisor
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[Job, int | None], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    from memleak.analysis.trend import MIN_ADAPTIVE_STEPS

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        TextColumn("{task.fields[stage]}"),
    )
    with Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("importing torch", total=None, stage="")

        def show(job: Job, step: int | None) -> None:
            done = max(0, step or 0)
            # An adaptive run can end at each doubling.
            total = job.settings.steps or max(MIN_ADAPTIVE_STEPS, 1 << done.bit_length())
            stage = "set-up" if step is None else f"step {step:,}" if step > 0 else "warm-up"
            name = "".join(filter(str.isprintable, job.name))
            progress.update(task, description=name, completed=done, total=total, stage=stage)

        yield show
