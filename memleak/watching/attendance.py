"""Runs one script to its end, however that comes, and turns it into one rank's account."""

import contextlib
import dataclasses
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from memleak import workload as workload_hooks
from memleak.model.errors import UsageError
from memleak.model.results import Result
from memleak.model.stacks import is_harness_file, waits_for_other_ranks
from memleak.settings import Settings
from memleak.watching import step_on
from memleak.watching.merging import Account, own_rank
from memleak.watching.script import AfterImport, Script

if TYPE_CHECKING:
    from memleak.watching.watcher import Watcher


class Terminated(KeyboardInterrupt):
    """The launcher is ending this rank."""


@dataclass(frozen=True)
class Request:
    script: Script
    settings: Settings
    step_on: str | None
    checkpoints: Path | None
    snapshot: Path | None
    timeout: float | None  # a script's evaluation may take any time, so there is no default


class Attendance:
    def __init__(
        self, request: Request, on_attach: Callable[[], None], on_hang: Callable[[Account], NoReturn]
    ) -> None:
        self._request, self._on_attach, self._on_hang = request, on_attach, on_hang
        self._watcher: Watcher | None = None
        self._class_name: str | None = None
        self._after_import = AfterImport("torch", self._attach)
        self._is_over = False
        self._reporting = threading.Lock()  # taken once, by the script's thread or by the clock's
        self.was_terminated = False

    def _attach(self) -> "Watcher":
        if self._watcher is None:
            self._after_import.cancel()
            from memleak.watching.watcher import Watcher

            request, rank = self._request, own_rank()
            snapshot = request.snapshot
            if snapshot and rank is not None:
                snapshot = snapshot.with_stem(f"{snapshot.stem}-rank{rank}")
            self._on_attach()
            self._watcher = Watcher(
                request.script.label,
                request.settings,
                step_on=request.step_on,
                class_name=self._class_name,
                checkpoints=None if rank else request.checkpoints,
                snapshot=snapshot,
                has_peers=rank is not None,
            )
        return self._watcher

    def run(self) -> Account:
        request, pid = self._request, os.getpid()
        error: BaseException | None = None
        try:
            tree = request.script.parse()
        except (SyntaxError, ValueError) as problem:
            raise UsageError(f"{request.script.label} is not valid Python: {problem}.") from None
        if request.step_on:
            self._class_name = step_on.instrument(request.step_on, tree, request.script.file)
        if "torch" in sys.modules or request.settings.device not in ("auto", "cpu"):
            self._attach()
        else:
            self._after_import.arm()
        step_on.on_return.append(lambda: self._attach().count_chosen())
        workload_hooks.step_listeners.append(lambda: self._attach().count_by_hand())
        if own_rank() is not None:
            signal.signal(signal.SIGTERM, self._on_sigterm)
            os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        if request.timeout:
            threading.Thread(target=self._watch_the_clock, name="memleak-timeout", daemon=True).start()
        try:
            request.script.run(tree)
        except BaseException as raised:
            if os.getpid() != pid:
                raise
            error = raised
        if os.getpid() != pid:  # a child that the script forked
            sys.exit(0)
        self._is_over = True
        self._reporting.acquire()
        return self._account(error)

    def _on_sigterm(self, *_: object) -> None:
        self.was_terminated = True
        if not self._is_over:
            raise Terminated

    def _account(self, error: BaseException | None) -> Account:
        if isinstance(error, SystemExit) and not error.code:
            error = None
        cause = "it was interrupted" if isinstance(error, KeyboardInterrupt) else "the script ended"
        result = self._attach().finish(error, cause)
        if isinstance(error, Terminated) and result.verdict != "fail":
            result = dataclasses.replace(
                result, verdict="error", ok=False, reason="The script was terminated."
            )
            return Account(result, "waiting")
        if error is None or result.traceback is None:
            return Account(result, "done")
        innermost = traceback.extract_tb(error.__traceback__)[-1].filename
        return Account(result, "waiting" if waits_for_other_ranks(innermost) else "failed")

    def _watch_the_clock(self) -> None:
        timeout, started = self._request.timeout or 0, time.monotonic()
        while not self._is_over:
            time.sleep(min(0.2, timeout))
            last = self._watcher.last_progress if self._watcher else started
            is_late = last is not None and time.monotonic() - last > timeout
            if is_late and self._reporting.acquire(blocking=False):
                self._is_over = True
                self._on_hang(self._account_of_hang(timeout))

    def _account_of_hang(self, timeout: float) -> Account:
        stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        start = next((i for i, frame in enumerate(stack) if frame.filename == self._request.script.file), 0)
        frames = [frame for frame in stack[start:] if not is_harness_file(frame.filename)]
        result = Result(
            self._request.script.label,
            "error",
            reason=f"The script timed out after {timeout:g} s without a step.",
            traceback="Traceback (most recent call last):\n"
            + "".join(traceback.format_list(frames)).rstrip(),
        )
        with contextlib.suppress(RuntimeError):  # the script's thread may wake and change the samples
            if self._watcher:
                sampler = self._watcher.session.sampler
                result = dataclasses.replace(result, steps=max(0, sampler.step), series=sampler.series("cpu"))
        return Account(result, "waiting" if waits_for_other_ranks(stack[-1].filename) else "hung")
