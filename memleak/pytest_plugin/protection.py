"""Takes back what an emulated pytest run did to files, if the emulator skipped a value."""

import atexit
import contextlib
import getpass
import os
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from memleak.undo.folder import Undone
from memleak.undo.library import log_this_process
from memleak.undo.log import UndoLog
from memleak.undo.recovery import recover
from memleak.undo.uploads import guard_uploads


class Protection:
    """A plugin. Before and after the tests it takes back only checkpoints, since reports are written then."""

    def __init__(self, config: pytest.Config) -> None:
        self.undone = Undone(notes=list(recover()))
        self._undo, self._pid = UndoLog(_temporary_folders(config)), os.getpid()
        log_this_process(self._undo.path)
        guard_uploads()  # another plugin may have imported the library already
        atexit.register(self._close)  # before the tests' own, so that it runs after them

    def _settle(self, *, only_weights: bool) -> Undone:
        log_this_process(None)
        undone = self._undo.settle(only_weights=only_weights, stays_inexact=True)
        log_this_process(self._undo.path)
        self.undone = Undone(
            undone.set_aside or self.undone.set_aside, notes=self.undone.notes + undone.notes
        )
        return undone

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        self._settle(only_weights=True)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        try:
            return (yield)
        finally:
            try:
                session._setupstate.teardown_exact(None)  # after an interruption, fixtures may still save
            finally:
                self._settle(only_weights=False)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self.undone.lines:
            terminalreporter.line(f"memleak: {line}")

    def _close(self) -> None:
        if os.getpid() == self._pid:
            undone = self._settle(only_weights=True)
            log_this_process(None)
            self._undo.close()
            sys.stderr.writelines(f"memleak: {line}\n" for line in undone.lines)


def _temporary_folders(config: pytest.Config) -> list[Path]:
    """Return where `tmp_path` will lie. No real run looks there, and pytest clears it out itself."""
    if chosen := getattr(config.known_args_namespace, "basetemp", None):
        return [Path(chosen)]
    root = os.environ.get("PYTEST_DEBUG_TEMPROOT") or tempfile.gettempdir()
    with contextlib.suppress(OSError, KeyError):
        return [Path(root, f"pytest-of-{getpass.getuser()}")]
    return [Path(root, "pytest-of-unknown")]
