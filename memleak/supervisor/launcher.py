"""The supervisor's side of the fork server."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Pipe
from pathlib import Path

from memleak.supervisor.fork_server import FORWARDED, KILL, adopt_orphans, kill_descendants
from memleak.system.tasks import IMPORT_MEMLEAK, Task

_POLL_SECONDS = {True: 0.1, False: 0.4}  # by whether it is isolated, and so may be stopped for its memory
_OUTPUT_TAIL = 4000
_SERVE = "from memleak.supervisor.fork_server import main; main(*sys.argv[1:])"
# The working folder leaves the path, or a user's random.py would be imported.
_BOOT = f"import sys; sys.path[:] = filter(None, sys.path); {IMPORT_MEMLEAK}; {_SERVE}"


class Signals(contextlib.ExitStack):
    """Collects the signals that this process gets, so that it outlives them, and wakes `Launcher.wait`."""

    def __init__(self, *waking: int) -> None:
        super().__init__()
        self.received: list[int] = []
        self.wakeup, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.callback(os.close, self.wakeup)
        self.callback(os.close, writer)
        self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer, warn_on_full_buffer=False))
        for number in (*FORWARDED, *waking):
            if number in waking or signal.getsignal(number) != signal.SIG_IGN:  # nohup's choice stays
                self.callback(signal.signal, number, signal.signal(number, self._note))

    def _note(self, number: int, _: object) -> None:
        if number in FORWARDED:
            self.received.append(number)


class Launcher:
    """Starts a fork server, has it start tasks, and learns how they end."""

    def __init__(
        self, signals: Signals, scratch: Path, preload: str, seed: int, stdout: int | None, *, is_real: bool
    ) -> None:
        """With a function to `preload`, tasks are isolated, and their output is kept and copied to `stdout`.

        Without, they share this process's terminal, streams and signals, and `stdout` may replace theirs.
        A job that `is_real` outlives both this process and the server.
        """
        self.exits: dict[int, tuple[int, float]] = {}  # the exit code and the time, by the task's index
        self.running: dict[int, int] = {}  # the index of each task, by its process ID
        self.output, self.is_lost = b"", False
        adopt_orphans()  # the tasks become this process's own, should the server be killed
        self._signals, self.is_isolated, self._stdout = signals, bool(preload), stdout
        self._is_killing, self._forwarded, self._started = False, 0, 0
        self._connection, theirs = Pipe()
        arguments = ["-c", _BOOT, str(theirs.fileno()), str(scratch), preload, "real" * is_real]
        os.set_inheritable(theirs.fileno(), True)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
        if self.is_isolated:
            environment = {"PYTHONHASHSEED": str(seed % 2**32), "PYTHONUNBUFFERED": "1", **os.environ}
            # malloc's per-thread cache counts as in use, and would add noise to the heap.
            tunables = [os.environ.get("GLIBC_TUNABLES"), "glibc.malloc.tcache_count=0"]
            self._server = subprocess.Popen(
                [sys.executable, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=environment | {"GLIBC_TUNABLES": ":".join(filter(None, tunables))},
                start_new_session=True,  # Ctrl-C reaches the supervisor alone, which then cleans up in order
            )
        else:
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            flags += ["-u"] * getattr(sys.__stdout__, "write_through", False)
            command = [sys.executable, *flags, *arguments]
            self._server = subprocess.Popen(command, stdout=stdout, close_fds=False)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
        self.pid = self._server.pid

    def _send(self, order: object) -> None:
        with contextlib.suppress(OSError):  # `wait` finds that the server is gone
            self._connection.send(order)

    def start(self, tasks: list[Task]) -> None:
        self.exits, self.output, self._started = {}, b"", len(tasks)
        self._send(tasks)

    @property
    def is_over(self) -> bool:
        """Whether every task has ended, or will never start."""
        return len(self.exits) >= self._started or (self.is_lost and not self.running)

    def wait_for_tasks(self) -> None:
        while not self.is_over:
            self.wait()

    @property
    def was_interrupted(self) -> bool:
        return bool(self._signals.received)

    def wait(self, seconds: float | None = None) -> None:
        """Wait a moment or `seconds`, or until a task ends or a signal comes. It drains the output."""
        output = [self._server.stdout.fileno()] if self._server.stdout else []
        sources = [self._signals.wakeup, *([] if self.is_lost else [self._connection.fileno()]), *output]
        deadline, ready = time.monotonic() + (seconds or _POLL_SECONDS[self.is_isolated]), output
        while ready == output and (left := deadline - time.monotonic()) > 0:
            ready = select.select(sources, [], [], left)[0]
            if output and output[0] in ready:
                chunk = os.read(output[0], 1 << 16)
                self.output = (self.output + chunk)[-_OUTPUT_TAIL:]
                if self._stdout is not None:
                    with contextlib.suppress(OSError):  # nobody can read it, but the job goes on
                        os.write(self._stdout, chunk)
        if self._signals.wakeup in ready:
            os.read(self._signals.wakeup, 4096)
        while not self.is_isolated and self._forwarded < len(self._signals.received):
            self._forward(self._signals.received[self._forwarded])
            self._forwarded += 1
        try:
            while self._connection.poll():
                self._take(self._connection.recv())
        except (EOFError, OSError):
            self.is_lost = True
            self._reap_orphans()

    def _forward(self, number: int) -> None:
        self._send(int(number))
        is_from_keyboard = number in (signal.SIGINT, signal.SIGQUIT)  # so the whole group has it
        for pid in self.running if self.is_lost and not is_from_keyboard else ():
            os.kill(pid, number)

    def _take(self, news: dict[int, int] | tuple[int, int, float] | None) -> None:
        if news is None:
            self.running, self._is_killing = {}, False
        elif isinstance(news, dict):
            self.running = news
        else:
            self.exits[news[0]] = news[1:]
            self.running = {pid: index for pid, index in self.running.items() if index != news[0]}

    def _reap_orphans(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._server.wait(1)  # until its children are handed over
        for pid, index in list(self.running.items()):
            try:
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    self._take((index, os.waitstatus_to_exitcode(ended[1]), time.time()))
            except ChildProcessError:  # the server had seen it end
                del self.running[pid]

    def kill(self, seconds: float) -> None:
        """End the tasks and all that they started. A server that does not answer in time is lost."""
        self._is_killing, deadline = True, time.monotonic() + seconds
        exits, self._started = dict(self.exits), 0
        self._send(KILL)
        while self._is_killing and not self.is_lost:
            self.wait()
            self.is_lost |= self._is_killing and time.monotonic() > deadline
        if self.is_lost:
            kill_descendants()
        self.exits, self.running = exits, {}  # of the tasks that had ended by themselves

    def close(self) -> None:
        """End the server. It takes its descendants with it, unless the job is real."""
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._server.wait(2)
        if self._server.stdout:
            self._server.stdout.close()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._server.pid, signal.SIGKILL)
        self._server.kill()
        self._server.wait()
