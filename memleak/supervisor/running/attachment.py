"""Measures a process that is already running, and leaves it running."""

import contextlib
import math
import os
import select
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import psutil

from memleak.analysis.ranks import merge
from memleak.capture.file import BROKEN_OFF, DOORBELL, is_supervised, read_header
from memleak.capture.folder import MAIN, Folder
from memleak.capture.orders import Action, Order, listener_of
from memleak.capture.records import Cause, Ending, Plan, Stop
from memleak.model.environment import describe_environment
from memleak.model.history import History
from memleak.model.results import Result
from memleak.supervisor.answering import Answering, OnLeak
from memleak.supervisor.finishing import Finishing
from memleak.supervisor.judging import judge_ended, judge_folder
from memleak.supervisor.launcher import Signals
from memleak.supervisor.running.asking import ask
from memleak.supervisor.running.target import describe, name_of, with_torch_below
from memleak.supervisor.tree import Root, is_alive
from memleak.system.errors import UsageError
from memleak.system.host_memory import kills_so_far

_POLL_SECONDS, _NEAR_POLL_SECONDS = 0.4, 0.05
_REVIEW_SECONDS = 5  # between two verdicts on a watched job, whose captures go when it ends
_LEAVING_SECONDS = 10  # for the process to take memleak's hooks out again
_WATCHED = "memleak was watching this job already, so this covers all of its steps so far."
OnUpdate = Callable[[int, History | None], None]  # is given the last measured step


class Attachment(contextlib.ExitStack):
    """Any signal that would end memleak ends the measuring instead."""

    def __init__(
        self, process: psutil.Process, plan: Plan, max_time: float | None, on_update: OnUpdate
    ) -> None:
        super().__init__()
        self._process, self._max_time, self._on_update = process, max_time, on_update
        self._plan = replace(plan, name=name_of(process), environment=describe_environment())
        self._signals = self.enter_context(Signals(DOORBELL))
        self._scratch = Path(
            self.enter_context(tempfile.TemporaryDirectory(prefix="memleak-", ignore_cleanup_errors=True))
        )

    def measure(self, on_leak: OnLeak) -> list[Result]:
        plan, process, kills = self._plan, self._process, kills_so_far()
        root = Root(Folder(self._scratch / "1", os.getpid()), plan)
        self.callback(root.lock.close)
        answering = Answering(plan, [root], self._scratch, on_leak)

        def serve() -> None:
            self._wait(_NEAR_POLL_SECONDS if answering.host.is_near else _POLL_SECONDS)
            answering.poll()
            answering.answer([root] if root.is_measuring else [])

        def serve_unless_interrupted() -> None:
            serve()
            if self._signals.received:
                raise KeyboardInterrupt

        order = Order(Action.ATTACH, plan=plan, folder=root.folder)
        if isinstance(folder := ask(process, order, self._scratch, serve_unless_interrupted), Path):
            return self._read_along(Folder(folder))
        below = with_torch_below(process)
        finishing, last = Finishing(plan, [root], self._scratch, self._max_time), time.monotonic()
        while is_alive(process) and root.is_measuring and root.main.header.is_paused != BROKEN_OFF:
            serve()
            recorder = answering.histories.get(root)
            self._on_update(root.main.header.step, recorder.history if recorder else None)
            finishing.stop = finishing.stop or (Stop.INTERRUPTED if self._signals.received else None)
            waited, last = time.monotonic() - last, time.monotonic()
            if finishing.is_done(waited) or len(self._signals.received) > 1:
                break
        answering.close()
        results = merge(judge_ended([plan], [root], [self._ending(kills)]), plan)
        self._await_leaving()
        notes = (
            [f"Only the total memory of these child processes was measured: {describe(below)}."]
            if below
            else []
        )
        return [replace(one, notes=one.notes + notes) for one in results]

    def _wait(self, seconds: float) -> None:
        if select.select([self._signals.wakeup], [], [], seconds)[0]:
            os.read(self._signals.wakeup, 4096)

    def _ending(self, kills: int | None) -> Ending:
        if is_alive(self._process):
            return Ending(Cause.OPERATOR, time.time())
        if kills is not None and kills_so_far() != kills:
            return Ending(Cause.ITSELF, time.time(), -signal.SIGKILL, has_kernel_killed=True)
        return Ending(Cause.UNKNOWN, time.time())

    def _await_leaving(self) -> None:
        """So that the process is as it was when the command returns, and can be attached to again."""
        deadline = time.monotonic() + _LEAVING_SECONDS
        while listener_of(self._process.pid) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _read_along(self, folder: Folder) -> list[Result]:
        """Follow a job that another memleak measures."""
        end, due, steps = time.monotonic() + (self._max_time or math.inf), 0.0, self._plan.settings.steps
        outcome, history, first = None, None, None
        with contextlib.suppress(OSError, UsageError):  # it has ended
            while True:
                header = read_header(folder.path / MAIN)
                first = max(0, header.step) if first is None else first
                is_last = time.monotonic() >= end or self._signals.received or header.is_finished
                is_last = is_last or header.step >= first + (steps or math.inf) or not is_alive(self._process)
                if is_last or time.monotonic() >= due:
                    outcome, due = (
                        judge_folder(folder, folder.read_ending()).outcome,
                        time.monotonic() + _REVIEW_SECONDS,
                    )
                    history = outcome.result.history
                self._on_update(header.step, history)
                if is_last or is_supervised(folder.path) is False:
                    break
                self._wait(_POLL_SECONDS)
        if outcome is None:
            raise UsageError(f"Process {self._process.pid} is no longer being measured. Try again.")
        return [replace(outcome.result, notes=[*outcome.result.notes, _WATCHED])]
