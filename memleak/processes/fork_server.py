"""The process between the supervisor and the jobs. It forks each job, so that they share what it imported.

When its connection closes, however the supervisor ended, it leaves no process and no temporary file behind.
"""

import contextlib
import ctypes
import enum
import faulthandler
import os
import pkgutil
import shutil
import signal
import time
import warnings
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import psutil

# What schedulers and terminals send. They are blocked here, so they stay pending as a sign of who got them.
FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
STACK_SIGNAL = signal.SIGRTMAX - 1  # makes a process write where it is; programs use the lower ones
START_UP_STACK = "start-up.txt"  # where the server writes that, in the scratch folder
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Task:
    """A call for a new process to make."""

    function: str  # module:name
    arguments: tuple[Any, ...]
    environment: dict[str, str] = field(default_factory=dict)


class Order(enum.Enum):
    """What the server can be sent, besides a list of tasks to start and a signal to pass on."""

    KILL = enum.auto()  # every descendant; it answers None when they are gone
    LEAVE = enum.auto()  # exit, and spare what a script left running on purpose


def main(descriptor: str, scratch: str, preload: str) -> None:
    """Serve until the supervisor is gone. Each forked child does its task from here, and exits as usual."""
    adopt_orphans()
    with warnings.catch_warnings(), open(os.path.join(scratch, START_UP_STACK), "w") as stack:
        warnings.filterwarnings("ignore", message="Failed to initialize NumPy")
        faulthandler.register(STACK_SIGNAL, stack)
        if preload:
            pkgutil.resolve_name(preload)()
        faulthandler.unregister(STACK_SIGNAL)
    task = None
    with Connection(int(descriptor)) as connection, contextlib.suppress(EOFError, OSError):
        task = _serve(connection)
    if task is None:
        kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)  # unloading torch takes longer than a small job
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)
    os.environ.update(task.environment)
    pkgutil.resolve_name(task.function)(*task.arguments)


def _serve(connection: Connection) -> Task:
    """Follow orders, and send (index, exit code, time) for each task that ends. Only a child returns."""
    running: dict[int, int] = {}
    while True:
        order = connection.recv() if connection.poll(_POLL_SECONDS if running else None) else None
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in running:
                    connection.send((running.pop(ended[0]), os.waitstatus_to_exitcode(ended[1]), time.time()))
        if order is Order.LEAVE:
            os._exit(0)
        elif order is Order.KILL:
            kill_descendants()
            running.clear()
            connection.send(None)
        elif isinstance(order, int):
            # One that is pending here too was sent to the whole group, so the tasks have it already.
            for pid in () if signal.sigtimedwait([order], 0.05) else running:
                os.kill(pid, order)
        elif order:
            while signal.sigtimedwait(FORWARDED, 0):  # these came before there was a task to get them
                pass
            for index, task in enumerate(order):
                with warnings.catch_warnings():  # BLAS threads are idle, and start again in the child
                    warnings.simplefilter("ignore", DeprecationWarning)
                    if not (pid := os.fork()):
                        return task  # type: ignore[no-any-return]
                running[pid] = index


def adopt_orphans() -> None:
    """Make orphaned descendants this process's children, so that even daemons are found."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        # All are stopped first, or a rank would report that the others died, in place of where it was stuck.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in descendants:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, 0)
