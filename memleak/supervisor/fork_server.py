"""The process between the supervisor and the jobs. It forks each job, so that they share what it imported.

When its connection closes, however the supervisor ended, it leaves no temporary file behind. It lets a real
job run to its end, and kills any other.
"""

import contextlib
import ctypes
import faulthandler
import os
import pkgutil
import select
import shutil
import signal
import time
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection

import psutil

from memleak.system.faults import announce_fault
from memleak.system.tasks import STACK_SIGNAL, Task

# What schedulers and terminals send. They are blocked here, so they stay pending as a sign of who got them.
FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
START_UP_STACK = "start-up.txt"  # where the server writes that, in the scratch folder
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


KILL = "kill"  # an order to end every descendant, which is answered with None when they are gone


def main(descriptor: str, scratch: str, preload: str, is_real: str) -> None:
    """Serve until the supervisor is gone. Each forked child does its task from here, and exits as usual."""
    adopt_orphans()
    with warnings.catch_warnings(), open(os.path.join(scratch, START_UP_STACK), "w") as stack:
        warnings.filterwarnings("ignore", message="Failed to initialize NumPy")
        faulthandler.register(STACK_SIGNAL, stack)
        if preload:
            pkgutil.resolve_name(preload)()
        faulthandler.unregister(STACK_SIGNAL)
    task, running, server = None, dict[int, int](), os.getpid()
    with (
        Connection(int(descriptor)) as connection,
        _waking_on_exits() as exits,
        contextlib.suppress(EOFError, OSError),
    ):
        task = _serve(connection, running, exits)
    if task is None:
        if is_real:
            _outlive(running)
        else:
            kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)  # unloading torch takes longer than a small job
    if not is_real:  # in case this process is killed along with the supervisor
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != server:
            os._exit(1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)
    os.environ.update(task.environment)
    pkgutil.resolve_name(task.function)(*task.arguments)


def _outlive(running: dict[int, int]) -> None:
    if running:
        announce_fault("its supervisor was killed")
    while running:
        running.pop(os.wait()[0], None)


@contextlib.contextmanager
def _waking_on_exits() -> Iterator[int]:
    """Yield a descriptor that can be read when a child has ended. Polling would slow the job."""
    ends = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    handler, earlier = signal.signal(signal.SIGCHLD, lambda *_: None), signal.set_wakeup_fd(ends[1])
    try:
        yield ends[0]
    finally:
        signal.set_wakeup_fd(earlier)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL if handler is None else handler)
        for end in ends:
            os.close(end)


def _serve(connection: Connection, running: dict[int, int], exits: int) -> Task:
    """Follow orders: tasks to start, a signal to pass on, or KILL. Only a child returns.

    It sends the tasks' indexes by process ID as they start, and (index, exit code, time) for each that ends.
    """
    while True:
        ready = select.select([connection.fileno(), exits], [], [])[0]
        if exits in ready:
            os.read(exits, 4096)
        order = connection.recv() if connection.fileno() in ready else None
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in running:
                    connection.send((running.pop(ended[0]), os.waitstatus_to_exitcode(ended[1]), time.time()))
        if order == KILL:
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
            connection.send(running)


def execute(arguments: list[str]) -> None:
    """A task that becomes another program."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(arguments[0], arguments)
    except OSError as error:
        os.write(2, os.fsencode(f"memleak: Cannot run {arguments[0]}: {error.strerror}.\n"))
        os._exit(2)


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
