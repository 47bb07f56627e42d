"""Runs jobs in worker processes, and gets a result out of each however it ends. It never imports torch."""

import contextlib
import dataclasses
import itertools
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

import memleak
from memleak.devices.host_memory import available_bytes
from memleak.runner.board import Board
from memleak.runner.jobs import STACK_SIGNAL, Job
from memleak.runner.postmortem import Ending, answers_of

_POLL_SECONDS = 0.05
_OUTPUT_TAIL = 4000
_DIAGNOSIS_SECONDS = 300  # memleak's own pauses do not count against --timeout
_LAST_BYTES = 128 * 1024**2
_RANK_GRACE_SECONDS = 5  # for the others to report after one rank has failed
# The working folder stays off the path until torch is imported, or a user's random.py would shadow Python's.
_BOOT = (
    "import sys; sys.path[:] = [p for p in sys.path if p]; sys.path.append(sys.argv.pop(1)); "
    "import runpy; runpy.run_module('memleak.runner.nursery', run_name='__main__')"
)


class Supervisor:
    def __init__(
        self, *, show_output: bool = False, on_progress: Callable[[Job, int | None], None] | None = None
    ) -> None:
        self._show_output, self._on_progress = show_output, on_progress
        self._root = Path(tempfile.mkdtemp(prefix="memleak-"))
        self._numbers = itertools.count()
        self._nursery: subprocess.Popen[bytes] | None = None
        self._output = b""
        self.was_interrupted = False

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_nursery()
        shutil.rmtree(self._root, ignore_errors=True)

    def new_folder(self) -> Path:
        folder = self._root / str(next(self._numbers))
        for name in ("tmp_path", "t"):  # a short name, since sockets are made below it
            (folder / name).mkdir(parents=True)
        return folder

    def _start_nursery(self, seed: int) -> None:
        orders, self._orders = os.pipe()
        self._answers, answers = os.pipe()
        environment = {"PYTHONHASHSEED": str(seed % 2**32), "PYTHONUNBUFFERED": "1", **os.environ}
        # malloc's per-thread cache counts as in use, and would add noise to the heap.
        tunables = [os.environ.get("GLIBC_TUNABLES"), "glibc.malloc.tcache_count=0"]
        environment["GLIBC_TUNABLES"] = ":".join(filter(None, tunables))
        home = str(Path(memleak.__file__).parents[1])
        self._nursery = subprocess.Popen(
            [sys.executable, "-c", _BOOT, home, str(orders), str(answers), str(self._root)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=(orders, answers),
            env=environment,
            start_new_session=True,  # Ctrl-C reaches the supervisor alone, which then cleans up in order
        )
        os.close(orders)
        os.close(answers)
        while self._next_answer() is None:
            pass

    def _stop_nursery(self) -> None:
        if self._nursery is None:
            return
        nursery, self._nursery = self._nursery, None
        os.close(self._orders)
        os.close(self._answers)
        with contextlib.suppress(subprocess.TimeoutExpired):
            nursery.wait(2)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(nursery.pid, signal.SIGKILL)
        nursery.wait()
        if nursery.stdout:
            nursery.stdout.close()

    def _next_answer(self) -> bytes | None:
        """Drain the output for a moment. Return the nursery's answer if one comes, or b"" if it has died."""
        assert self._nursery is not None and self._nursery.stdout is not None
        output = self._nursery.stdout.fileno()
        deadline = time.monotonic() + _POLL_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            ready = select.select([output, self._answers], [], [], left)[0]
            chunk = os.read(output, 1 << 16) if output in ready else b""
            self._output = (self._output + chunk)[-_OUTPUT_TAIL:]
            if self._show_output:
                sys.stderr.buffer.write(chunk)
                sys.stderr.buffer.flush()
            if self._answers in ready and not chunk:
                return os.read(self._answers, 64)
        return None

    def _order(self, line: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._orders, line + b"\n")

    def run(self, job: Job) -> list[Any]:
        """Return one answer for each rank: a Result, or what a listing job found."""
        boards = [Board(job.file("board", rank), create=True) for rank in job.ranks]
        job_file = job.folder / "job"
        job_file.write_bytes(pickle.dumps(job))
        try:
            if self._nursery is None:
                self._start_nursery(job.settings.seed)
            else:
                self._output = b""
            self._order(os.fsencode(job_file))
            ending = self._await_end(job, boards)
        except KeyboardInterrupt:
            self.was_interrupted = True
            ending = self._kill("was interrupted")
        answers = answers_of(job, boards, ending)
        shutil.rmtree(job.folder, ignore_errors=True)
        return answers

    def _await_end(self, job: Job, boards: list[Board]) -> Ending:
        beats, since, failed_at = None, time.monotonic(), None
        vanished: list[int] = []
        while (answer := self._next_answer()) is None:
            now = time.monotonic()
            if self._on_progress:
                self._on_progress(job, boards[0].step)
            if (latest := [board.beat for board in boards]) != beats:
                beats, since = latest, now
            timeout = job.settings.timeout
            is_paused = any(board.is_paused for board in boards)
            if now - since > (max(timeout, _DIAGNOSIS_SECONDS) if is_paused else timeout):
                self._ask_for_stacks(job)
                return self._kill(f"timed out after {timeout:g} s", is_hang=True)
            if job.has_ranks:
                if all(job.file("answer", rank).exists() for rank in job.ranks):
                    return self._kill("was stopped")
                vanished += [rank for rank in _vanished_ranks(job) if rank not in vanished]
                if failed_at is None and (vanished or any(board.ended_at for board in boards)):
                    failed_at = now
            if failed_at is not None and not is_paused and now - max(failed_at, since) > _RANK_GRACE_SECONDS:
                return dataclasses.replace(self._kill("was stopped"), vanished=vanished)
            if available_bytes() < _LAST_BYTES and self._resident_bytes() > 8 * _LAST_BYTES:
                return self._kill("was stopped because it had nearly used up the machine's memory")
        if not answer:
            self._stop_nursery()
            return Ending(None, self._tail(), "lost the process that supervises it")
        return Ending(int(answer), self._tail())

    def _resident_bytes(self) -> int:
        total = 0
        with contextlib.suppress(psutil.Error):
            for process in (
                psutil.Process(self._nursery.pid).children(recursive=True) if self._nursery else ()
            ):
                total += process.memory_info().rss
        return total

    def _tail(self) -> str:
        return self._output.decode(errors="replace")

    def _ask_for_stacks(self, job: Job) -> None:
        for rank in job.ranks:
            with contextlib.suppress(OSError, ValueError):
                os.kill(int(job.file("pid", rank).read_text()), STACK_SIGNAL)
        time.sleep(0.3)

    def _kill(self, cause: str, *, is_hang: bool = False) -> Ending:
        if self._nursery is not None:
            self._order(b"")
            deadline = time.monotonic() + (1 if self.was_interrupted else 30)
            while self._next_answer() is None and time.monotonic() < deadline:
                pass
        return Ending(None, self._tail(), cause, is_hang)


def _vanished_ranks(job: Job) -> Iterator[int]:
    """Yield the ranks that are gone without an answer. The launcher takes a plain exit for success."""
    for rank in job.ranks:
        try:
            is_gone = psutil.Process(int(job.file("pid", rank).read_text())).status() == psutil.STATUS_ZOMBIE
        except (OSError, ValueError):  # not started yet
            continue
        except psutil.NoSuchProcess:
            is_gone = True
        if is_gone and not job.file("answer", rank).exists():
            yield rank
