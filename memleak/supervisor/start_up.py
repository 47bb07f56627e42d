"""Tells a slow start from one that hangs, before any process of the job has a capture to show progress in."""

import contextlib

import psutil


class StartUp:
    """Importing torch and building the probes may take minutes, but neither stands still meanwhile."""

    def __init__(self, pid: int, patience: float, most: float) -> None:
        """It may do nothing for `patience` seconds, and take `most` in all."""
        self._pid, self._patience, self._left = pid, patience, most
        self._work: list[object] = []
        self._idle = 0.0

    def hangs(self, waited: float) -> bool:
        earlier, self._work = self._work, _work_done(self._pid)
        self._idle = self._idle + waited if self._work == earlier else 0
        self._left -= waited
        return self._idle > self._patience or self._left < 0


def _work_done(pid: int) -> list[object]:
    work: list[object] = []
    with contextlib.suppress(psutil.Error):  # one has just ended
        for process in (server := psutil.Process(pid), *server.children(recursive=True)):
            work.append(process.cpu_times())
            # These show one that waits for a slow disk, or for another's build.
            with contextlib.suppress(NotImplementedError):  # gVisor does not count them
                work.append(process.num_ctx_switches())
    return work
