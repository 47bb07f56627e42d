"""Stops a job as its operator would: Ctrl-C, then SIGTERM if that is not enough, and SIGKILL last."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from memleak.capture.file import read_header
from memleak.supervisor.launcher import Launcher
from memleak.supervisor.tree import Root, is_alive

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
_STEPPING_SECONDS = 5  # for which a job may go on taking steps after a signal
_IDLE_SECONDS = 10
_BUSY_SECONDS = 120  # for other work, such as a last evaluation
_WRITING_SECONDS = 600
_SAVE_RATE = 1024**2  # bytes a second. A log is slower
_BUSY_SHARE = 0.1  # of a core


class _Work(NamedTuple):
    time: float
    written: int
    cpu_seconds: float
    beats: list[int]


class Stopper:
    """No signal comes while the job is writing, since that may be a checkpoint."""

    def __init__(self, launcher: Launcher, roots: list[Root]) -> None:
        self._launcher = launcher
        self._mains = [tree.main for root in roots for tree in root.live]
        self._signals, self._work = list(_SIGNALS), self._work_done()
        self._since = self._busy_at = self._work.time  # the last signal, and the last work
        self._has_signalled = False

    def run(self, seconds: float) -> None:
        """Go on until the job has gone, or for `seconds`."""
        deadline = time.monotonic() + seconds
        while (left := self._remaining()) and time.monotonic() < deadline:
            self._launcher.wait(0.25)
            if time.monotonic() - self._work.time >= 0.2 and self._is_due():
                self._send(self._signals.pop(0), left)

    def _remaining(self) -> list[psutil.Process]:
        return [main.process for main in self._mains if main.process and is_alive(main.process)]

    def _descendants(self) -> list[psutil.Process]:
        return [one for one in psutil.Process().children(recursive=True) if one.pid != self._launcher.pid]

    def _work_done(self) -> _Work:
        written, seconds = 0, 0.0
        for process in self._descendants():
            with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # gVisor counts no writes
                seconds += sum(process.cpu_times()[:2])
                written += process.io_counters().write_chars
        return _Work(time.monotonic(), written, seconds, [read_header(one.path).beat for one in self._mains])

    def _is_due(self) -> bool:
        before, now = self._work, self._work_done()
        self._work, span, waited = now, now.time - before.time, now.time - self._since
        if now.written - before.written > _SAVE_RATE * span:
            self._busy_at = now.time
            return bool(self._signals) and waited > _WRITING_SECONDS
        if now.cpu_seconds - before.cpu_seconds > _BUSY_SHARE * span:
            self._busy_at = now.time
        is_stepping = now.beats != before.beats and waited > _STEPPING_SECONDS
        is_late = now.time - self._busy_at > _IDLE_SECONDS or waited > _BUSY_SECONDS
        return bool(self._signals) and (not self._has_signalled or is_stepping or is_late)

    def _send(self, number: signal.Signals, left: list[psutil.Process]) -> None:
        if number is signal.SIGKILL:
            self._launcher.kill(30)
            return
        # The terminal gives Ctrl-C to a whole group, and a launcher passes it on to those outside.
        targets = list(filter(_is_in_our_group, self._descendants())) if number is signal.SIGINT else left
        heeding = [one for one in targets if not _ignores(one, number)]
        # As in a job that a shell runs in the background.
        self._has_signalled = any(one in heeding for one in left)
        self._since = self._busy_at = time.monotonic()
        for process in heeding:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


def _is_in_our_group(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError):
        return os.getpgid(process.pid) == os.getpgrp()
    return False


def _ignores(process: psutil.Process, number: int) -> bool:
    with contextlib.suppress(OSError, IndexError):
        ignored = re.findall(rb"SigIgn:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_bytes())[0]
        return bool(int(ignored, 16) >> (number - 1) & 1)
    return False
