"""Records, from /proc, the children that record nothing themselves."""

import contextlib
import os
import time
from collections.abc import Container
from dataclasses import replace

import psutil

from memleak.capture.file import Capture
from memleak.capture.folder import Folder
from memleak.capture.kinds import PRIVATE
from memleak.capture.records import Child, Plan, Role, Status
from memleak.model.results import UNDECIDED, Result
from memleak.system.host_memory import private_bytes

_START_UP_SECONDS = 5  # any program grows while it loads
_SAMPLES_PER_RUN = 24  # as for the heaps


class OutsideSampler:
    """Keeps a capture of the private memory of each such child, by its parent's steps, while it lives."""

    def __init__(self, folder: Folder, plan: Plan) -> None:
        self._folder, self._plan = folder, plan
        self._captures: dict[psutil.Process, tuple[Capture, int, float]] = {}  # with its first step and time
        self._next_step = 1
        self._pids: list[int] = []
        self._descendants: list[psutil.Process] = []

    def sample(self, parent: int, step: int, recording: Container[int]) -> None:
        """`recording` has the IDs of the children that need no help."""
        if step < self._next_step:
            return
        self._next_step = step + 1 + step // _SAMPLES_PER_RUN
        with contextlib.suppress(psutil.Error, OSError):  # one has just ended
            silent = {child for child in self._descendants_of(parent) if child.pid not in recording}
            for process in self._captures.keys() - silent:
                os.unlink(self._captures.pop(process)[0].path or "")
            for process in silent:
                private = private_bytes(process)
                capture, first, since = self._captures.get(process) or self._follow(process, step)
                if private:  # a zombie has none
                    capture.column(PRIVATE.name, "host", 1024).add(step - first, private)
                if time.monotonic() - since > _START_UP_SECONDS:
                    capture.beat(step - first)

    def _descendants_of(self, parent: int) -> list[psutil.Process]:
        """Finding them reads a file of every process on the machine, so it waits until those have changed."""
        if (pids := psutil.pids()) != self._pids:
            self._descendants, self._pids = psutil.Process(parent).children(recursive=True), pids
        return self._descendants

    def _follow(self, process: psutil.Process, step: int) -> tuple[Capture, int, float]:
        child = Child(f"{process.name()} (process {process.pid})", process.name(), time.monotonic_ns())
        status = Status(Result(self._plan.name, UNDECIDED), child=child)
        capture = self._folder.new_capture(
            replace(self._plan, role=Role.HELPER), status, f"outside-{process.pid}.capture"
        )
        capture.column(PRIVATE.name, "host", 1024)
        capture.publish()
        return self._captures.setdefault(process, (capture, step, time.monotonic()))
