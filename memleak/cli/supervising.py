"""A supervisor as the commands use it: with its log, a progress bar, and an early word about a leak."""

import contextlib
import datetime
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from memleak.analysis.trend import MIN_ADAPTIVE_STEPS
from memleak.capture.file import UNSET
from memleak.capture.records import Plan, Role
from memleak.cli.options import is_verbose
from memleak.cli.streams import tell
from memleak.emulator.launch import current_emulation
from memleak.model.results import FORESEEABLE_STEPS, Result
from memleak.settings import Settings
from memleak.supervisor.kept import require_unused
from memleak.supervisor.suite import PRELOAD
from memleak.supervisor.supervisor import Supervisor
from memleak.system.text import printable
from memleak.undo.library import leave_outer_log
from memleak.undo.log import UndoLog

_LINE_SECONDS = 15


def warn_of_leak(result: Result, seconds_per_step: float) -> None:
    finding, rank = result.findings[0], "" if result.rank is None else f" on rank {result.rank}"
    words = [f"{result.name} leaks{rank}. {finding.message}"]
    words += [f"It is allocated at {site.file}:{site.line}." for site in finding.sites[:1]]
    if (steps := finding.steps_until_full) is not None and steps < FORESEEABLE_STEPS:
        left = datetime.timedelta(seconds=min(round(steps * seconds_per_step), 10**12))
        words.append(f"It runs out of memory in about {int(float(f'{steps:.2g}')):,} steps, or {left}.")
    tell(" ".join([*words, "The job continues."]))


def announce_stop() -> None:
    tell("The measurement is complete. Stopping the job as Ctrl-C would.")


def protecting_files(settings: Settings, *, always: bool = False) -> AbstractContextManager[UndoLog | None]:
    """Return the undo log that an emulated command needs, or one that cuts its programs short `always`."""
    if settings.write_files or not (always or current_emulation()):
        leave_outer_log()
        return contextlib.nullcontext()
    return UndoLog(always=always)


@contextlib.contextmanager
def supervising_workloads(
    preload: str = PRELOAD,
    *,
    show_output: bool,
    capture: str | None,
    undo: UndoLog | None,
    logs_progress: bool = False,
) -> Iterator[Supervisor]:
    """One that `logs_progress` writes a line now and then where it can draw no bar, as in a CI job."""
    captures = require_unused(Path(capture), None) if capture else None
    with Supervisor(
        Role.WORKLOAD, captures=captures, stdout=2 if show_output else None, preload=preload, undo=undo
    ) as supervisor:
        if os.isatty(2) and not show_output and not is_verbose():
            supervisor.on_progress = supervisor.enter_context(_progress_bar())
        elif logs_progress:
            supervisor.on_progress = _progress_lines()
        yield supervisor


def _stage(step: int) -> str:
    return "set-up" if step == UNSET else f"step {step:,}" if step > 0 else "warm-up"


def _progress_lines() -> Callable[[Plan, int], None]:
    due = time.monotonic() + _LINE_SECONDS

    def show(plan: Plan, step: int) -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + _LINE_SECONDS
            tell(f"running {plan.name}: {_stage(step)}")

    return show


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[Plan, int], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(20), TextColumn("{task.fields[at]}"))
    with Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("importing torch", total=None, at="")

        def show(plan: Plan, step: int) -> None:
            done = max(0, step)
            # An adaptive run can end at each doubling.
            total = plan.settings.steps or max(MIN_ADAPTIVE_STEPS, 1 << done.bit_length())
            progress.update(
                task, description=printable(plan.name), completed=done, total=total, at=_stage(step)
            )

        yield show
