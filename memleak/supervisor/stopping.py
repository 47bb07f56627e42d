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
from memleak.supervisor.saving import SaveWatch
from memleak.supervisor.tree import Root, is_alive
from memleak.supervisor.unarmed import has_torch

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
_GOING_ON_SECONDS = 5  # for which a job may go on with its work after a signal
_IDLE_SECONDS = 10
_BUSY_SECONDS = 120  # for other work, such as a last evaluation
_SAVING_SECONDS = 600
_BUSY_SHARE = 0.1  # of a core
_POLL_SECONDS, _WORK_SECONDS = 0.05, 0.5


class _Work(NamedTuple):
    time: float
    cpu_seconds: float
    beats: list[int]


class Stopper:
    """No signal comes while the job may be saving."""

    def __init__(self, launcher: Launcher, roots: list[Root]) -> None:
        self._launcher, self._saves = launcher, SaveWatch()
        self._mains = [tree.main for root in roots for tree in root.live]
        self._programs = [one for one in self._mains if not one.recording.plan.is_command]
        self._signals, self._work = list(_SIGNALS), self._work_done()
        self._since = self._busy_at = self._work.time  # the last signal, and the last work
        are_ending = (
            one.header.is_finished and not one.recording.status.progress.runs_on for one in self._programs
        )
        # One that is ending by itself, or that the user has signalled, is given time first.
        self._is_due = not (launcher.was_interrupted or (self._programs and all(are_ending)))

    def run(self, seconds: float) -> None:
        """Go on until the job has gone, or for `seconds`."""
        deadline = time.monotonic() + seconds
        while (left := self._remaining()) and time.monotonic() < deadline:
            if time.monotonic() - self._work.time >= _WORK_SECONDS:
                self._is_due |= self._has_had_its_time()
            if (
                self._saves.is_saving(self._descendants())
                and time.monotonic() - self._since < _SAVING_SECONDS
            ):
                self._busy_at = time.monotonic()
            elif self._is_due and self._signals:
                self._send(self._signals.pop(0), left)
            self._launcher.wait(_POLL_SECONDS)

    def _remaining(self) -> list[psutil.Process]:
        """A shell may have gone on to its next program. A program's own children are left to it."""
        left = [main.process for main in self._mains if main.process]
        for process in self._descendants() if len(self._programs) < len(self._mains) else ():
            with contextlib.suppress(psutil.Error):
                if process not in left and _is_in_our_group(process) and not has_torch(process.ppid()):
                    left.append(process)
        return list(filter(is_alive, left))

    def _descendants(self) -> list[psutil.Process]:
        return [one for one in psutil.Process().children(recursive=True) if one.pid != self._launcher.pid]

    def _work_done(self) -> _Work:
        seconds = 0.0
        for process in self._descendants():
            with contextlib.suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:2])
        return _Work(time.monotonic(), seconds, [read_header(one.path).beat for one in self._mains])

    def _has_had_its_time(self) -> bool:
        before, now = self._work, self._work_done()
        self._work, waited = now, now.time - self._since
        if now.cpu_seconds - before.cpu_seconds > _BUSY_SHARE * (now.time - before.time):
            self._busy_at = now.time
        goes_on = now.beats != before.beats or not any(is_alive(one.process) for one in self._programs)
        is_late = now.time - self._busy_at > _IDLE_SECONDS or waited > _BUSY_SECONDS
        return is_late or (goes_on and waited > _GOING_ON_SECONDS)

    def _send(self, number: signal.Signals, left: list[psutil.Process]) -> None:
        if number is signal.SIGKILL:
            self._launcher.kill(30)
            return
        # The terminal gives Ctrl-C to a whole group, and a launcher passes it on to those outside.
        targets = list(filter(_is_in_our_group, self._descendants())) if number is signal.SIGINT else left
        heeding = [one for one in targets if not _ignores(one, number)]
        self._is_due = not any(
            one in heeding for one in left
        )  # as in a job that a shell runs in the background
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
