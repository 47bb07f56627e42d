"""Tells from outside whether a job may be in the middle of a save."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from memleak.undo.weights import has_name_of_weights

_LOG_SECONDS = 3  # after which an open file that is written slowly is taken for a log
_SAVE_RATE = 1024**2  # bytes a second
_RATE_SECONDS = 0.25


class SaveWatch:
    """A save empties its file first, and may then compute for a long time before it writes."""

    def __init__(self) -> None:
        self._opened: dict[tuple[int, str], float] = {}  # by process and path: when it was first seen
        self._written: tuple[float, int] | None = None
        self._is_writing = True

    def is_saving(self, processes: Iterable[psutil.Process]) -> bool:
        now, written, files = time.monotonic(), 0, []
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError):
                files += [(process.pid, path) for path in _files_being_written(process)]
            with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # gVisor counts no writes
                written += process.io_counters().write_chars
        self._opened = {file: self._opened.get(file, now) for file in files}
        then, before = self._written = self._written or (now, written)
        if now - then >= _RATE_SECONDS:
            self._written, self._is_writing = (now, written), written - before > _SAVE_RATE * (now - then)
        return any(
            self._is_writing or now - since < _LOG_SECONDS or has_name_of_weights(Path(path))
            for (_, path), since in self._opened.items()
        )


def _files_being_written(process: psutil.Process) -> list[str]:
    """Leave out the standard streams, shared memory, what is appended to, and what memleak has opened."""
    inherited = {one.path for one in psutil.Process().open_files()}
    return [
        one.path
        for one in process.open_files()
        if one.fd > 2 and one.flags & (os.O_WRONLY | os.O_RDWR) and not one.flags & os.O_APPEND
        if not (
            one.path in inherited
            or one.path.startswith("/dev/")
            or one.path.endswith((".capture", "/stack.txt"))
        )
    ]
