"""The undo log of a command that is running."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO

import psutil

from memleak.settings import UNDO_LOG
from memleak.system.errors import UsageError
from memleak.system.ranks import own_rank
from memleak.undo.folder import HEARTBEAT_SECONDS, LogFolder, Undone, is_unused
from memleak.undo.library import leave_outer_log, log_children
from memleak.undo.recovery import PREFIX, home_for_read_only


class UndoLog(contextlib.ExitStack):
    """Logs the changes of the programs that this process starts. Call `settle` when they have ended."""

    def __init__(self, outputs: Iterable[Path] = (), *, always: bool = False) -> None:
        """Changes are undone if the emulator skipped a value, or `always`. The `outputs` are left alone."""
        super().__init__()
        self._always, self._pid, self._is_settled = always, os.getpid(), True
        self._outer = os.environ.get(UNDO_LOG)
        leave_outer_log()
        project = Path.cwd().resolve()
        # The ranks under one launcher share a log, since they share their files.
        owner = psutil.Process() if own_rank() is None else psutil.Process(os.getppid())
        name = f"{PREFIX}{time.strftime('%Y%m%d-%H%M%S', time.localtime(owner.create_time()))}-{owner.pid}"
        home = project if os.access(project, os.W_OK) else home_for_read_only(project)
        self._log = LogFolder(home / name, project)
        self.path = self._log.path
        log_children(self.path)
        try:
            self._lock = self._open()
            self.leave_alone(*outputs)
        except OSError as error:
            cure = "To let the program change them, pass --write-files."
            raise UsageError(
                f"Cannot protect the program's files in {home}: {error.strerror}. {cure}"
            ) from None
        self._has_ended = threading.Event()
        threading.Thread(target=self._beat, name="memleak-heartbeat", daemon=True).start()
        self.callback(self._close)

    def _open(self) -> IO[bytes]:
        log = self._log
        log.path.mkdir(parents=True, exist_ok=True)
        lock = (log.path / "lock").open("a+b")
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_SH)
        with (log.path / "identity").open("ab") as identity:
            with contextlib.suppress(OSError):
                fcntl.flock(identity, fcntl.LOCK_EX)
            if not identity.seek(0, os.SEEK_END):  # or another rank was first
                (log.folder / ".gitignore").write_text("*\n")
                (log.path / "paths").write_bytes(os.fsencode(log.project) + b"\0")
                (log.path / "inexact").write_bytes(b"%d" % self._always)
                log.empty()
                identity.write(log.identity)
        return lock

    def _beat(self) -> None:
        """Leave a trace of when the run was last alive, in case it is killed."""
        while not self._has_ended.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self._lock.fileno())

    def leave_alone(self, *paths: Path) -> None:
        """Keep these files and folders out of the log, for the programs that start from now on."""
        real = [path.resolve() for path in paths]
        with (self.path / "paths").open("ab") as file:
            file.writelines(
                os.fsencode(one) + b"\0" for one in real if not self._log.project.is_relative_to(one)
            )

    def begin_job(self) -> None:
        """Runs that are `always` undone are compared, so each starts without even the logs of the last."""
        if self._always and self._log.restorer:
            self._log.restorer.clear()

    def settle(self, *, only_weights: bool = False, stays_inexact: bool = False) -> Undone:
        """Undo the changes so far, or let them stand. Among ranks, that is left to the last to end."""
        if own_rank() is not None and not is_unused(self._lock):
            self._is_settled = False
            return Undone()
        if self._log.is_inexact and self._outer:
            with contextlib.suppress(OSError):  # what that command does next may rest on this run
                Path(self._outer, "inexact").write_bytes(b"1")
        self._is_settled = False
        undone, self._is_settled = self._log.settle(float("inf"), only_weights=only_weights)
        if self._is_settled and not (self._always or stays_inexact):
            (self.path / "inexact").write_bytes(b"0")
        return replace(undone, set_aside=self._log.set_aside) if self._always else undone

    def _close(self) -> None:
        self._has_ended.set()
        with self._lock, contextlib.suppress(OSError):  # what is not done here is left to the next start
            if os.getpid() == self._pid and self._is_settled and not (self.path / "records").stat().st_size:
                self._log.remove()
