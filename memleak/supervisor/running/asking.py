"""Gives a running process an order, and waits for its reply. A job that memleak started is listening."""

import contextlib
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import psutil

from memleak.capture.orders import Order, Sent
from memleak.model import __version__
from memleak.supervisor.running import debugger
from memleak.supervisor.tree import is_alive
from memleak.supervisor.unarmed import interpreter_of
from memleak.system.errors import UsageError

_MAIN_THREAD_SECONDS = 3  # for which a main thread that waits for something is waited for
_TAKING_SECONDS = 60
# It must print nothing and raise nothing, whatever has become of the files by then.
_SCRIPT = """
def visit():
    try:
        try:
            import gc
            was_enabled = gc.isenabled()
            gc.disable()  # a finalizer may only work on the program's threads
            try:
                from memleak import __version__
                from memleak.system import garbage
                garbage.postpone_collection()
            finally:
                if was_enabled:
                    gc.enable()
            if __version__ != {version!r}:
                raise ImportError("it has version " + __version__)
            with garbage.collections_left_to_others():
                from memleak.agent.steps.attaching import visit
        except Exception as error:
            with open({problem!r}, "w") as file:
                file.write(str(error) or repr(error))
        else:
            visit({order!r})
    except BaseException:
        pass
"""
_IN_NEW_THREAD = """
import _thread, os, types
os.unlink({own!r})
if isinstance(_thread.start_new_thread, types.BuiltinFunctionType):
    _thread.start_new_thread(visit, ())
"""


def ask(process: psutil.Process, order: Order, scratch: Path, wait: Callable[[], None]) -> object:
    """`wait` is called until the reply is there. It should take a moment."""
    reply, problem, pid = scratch / "reply", scratch / "problem", process.pid
    with contextlib.closing(Sent(replace(order, reply=reply), pid, scratch)) as sent:
        if not sent.ring():
            _visit(
                pid, _SCRIPT.format(version=__version__, problem=str(problem), order=str(sent.path)), scratch
            )
        deadline = time.monotonic() + _TAKING_SECONDS
        while not reply.exists():
            if problem.exists() and (cause := problem.read_text()):
                cure = f"{interpreter_of(process)} -m pip install memleak=={__version__}"
                raise UsageError(f"Process {pid} cannot import memleak: {cause}. Install it there: {cure}")
            if not is_alive(process) and not reply.exists():
                raise UsageError(f"Process {pid} ended before it had answered.")
            if not sent.is_taken:
                if time.monotonic() > deadline:
                    raise UsageError(
                        f"Process {pid} did not answer. One of its threads never releases the GIL."
                    )
                sent.ring()
            wait()
    if isinstance(answer := pickle.loads(reply.read_bytes()), RuntimeError):
        raise UsageError(f"Process {pid} could not answer, because {answer}.")
    return answer


def _visit(pid: int, source: str, scratch: Path) -> None:
    if not _run_by_python(pid, source):
        (script := scratch / "visit.py").write_text(f"{source}\nvisit()\n", encoding="utf-8")
        debugger.run_in(pid, script)


def _run_by_python(pid: int, source: str) -> bool:
    """Python 3.14 runs a file in another process of its version, once that one's main thread gets to it."""
    if not hasattr(sys, "remote_exec"):
        return False
    # The file removes itself. Were it gone when that time comes, the process would print an error.
    descriptor, name = tempfile.mkstemp(prefix="memleak-visit-", suffix=".py")
    with open(descriptor, "w", encoding="utf-8") as file:
        file.write(source + _IN_NEW_THREAD.format(own=name))
    try:
        sys.remote_exec(pid, name)
    except (OSError, RuntimeError):  # gdb may yet succeed, and says what to do if it does not
        os.unlink(name)
        return False
    deadline = time.monotonic() + _MAIN_THREAD_SECONDS
    while os.path.exists(name) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not os.path.exists(name)
