"""Has each child of a measured process record a capture of its own, under fork, forkserver and spawn."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import re
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

import wrapt

from memleak.agent.probes.collector import Collector, reveal_frozen_objects
from memleak.agent.steps.kinds import Priority, StepKind
from memleak.agent.steps.watcher import Watcher
from memleak.capture.file import is_supervised
from memleak.capture.folder import Folder
from memleak.capture.records import Child, Plan, Role, Status
from memleak.model.results import UNDECIDED, Result
from memleak.system.stacks import claim_as_user_code, claimed_files
from memleak.system.tasks import IMPORT_MEMLEAK

if TYPE_CHECKING:
    from memleak.agent.session import Session

_RECEIVES = StepKind(Priority.RECEIVE, "batches or tasks")
# What marks a step in a child that runs no model: a module, a class in it, and a method.
_MARKS = {
    ("multiprocessing.connection", "Connection", "_recv_bytes"): _RECEIVES,
    ("socket", "socket", "accept"): _RECEIVES,
    ("multiprocessing.queues", "Queue", "put"): StepKind(Priority.SEND, "items that it sends"),
}
_PAUSES = StepKind(Priority.PAUSE, "calls of time.sleep()")
# The measurement of this process, which a forked child inherits and must end.
inherited = contextlib.ExitStack()
_watchers: list[Watcher] = []  # that of this process, if it is a child


def follow_children(plan: Plan, folder: Folder) -> None:
    """Call once in a measured process. What it forks follows its own children in turn."""
    reveal_frozen_objects()
    settings = replace(plan.settings, steps=None, device="auto")
    plan = Plan(plan.name, settings, plan.subject, Role.HELPER, rank=plan.rank)
    os.register_at_fork(after_in_child=lambda: _after_fork(plan, folder))

    def with_start(call: Callable[..., dict[str, Any]], _: object, args: Any, kwargs: Any) -> dict[str, Any]:
        start = _StartOnArrival(pickle.dumps((plan, folder, claimed_files)))
        return call(*args, **kwargs) | {"memleak": start}

    wrapt.wrap_function_wrapper("multiprocessing.spawn", "get_preparation_data", with_start)


@dataclass(frozen=True)
class _StartOnArrival:
    """Goes with what multiprocessing sends to a new interpreter, and starts the measurement as it is read."""

    arguments: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        code = f"{IMPORT_MEMLEAK}; from {__name__} import after_spawn; after_spawn(arguments)"
        return exec, (code, {"arguments": self.arguments})


def after_spawn(arguments: bytes) -> None:
    plan, folder, files = pickle.loads(arguments)
    for file in files:
        claim_as_user_code(file)
    follow_children(plan, folder)
    _watch_child(plan, folder)


def _after_fork(plan: Plan, folder: Folder) -> None:
    with contextlib.suppress(Exception):  # another thread may have been in the middle of a sample
        inherited.close()
    Collector.freeze_inherited()
    _watch_child(plan, folder)


def _watch_child(plan: Plan, folder: Folder) -> None:
    """Wait for this child's first step. Most children take none, so nothing is opened before."""
    parents_process = multiprocessing.current_process()

    def open_session() -> "Session":
        from memleak.agent.session import Session

        process = multiprocessing.current_process()
        name = f"child process {os.getpid()}" if process is parents_process else process.name
        group = re.sub(r"[\d:]+", "", name)
        if worker := sys.modules["torch"].utils.data.get_worker_info():
            name, group = f"DataLoader worker {worker.id}", type(worker.dataset).__name__
            watcher.unhook()  # its transforms may be modules
        status = Status(Result(plan.name, UNDECIDED), child=Child(name, group, time.monotonic_ns()))
        capture = folder.new_capture(plan, status, f"child-{os.getpid()}-{time.monotonic_ns()}.capture")
        return inherited.enter_context(Session(capture, "cpu"))

    watcher = Watcher(open_session, None, None)
    _watchers[:] = [watcher]
    if is_supervised(folder.path) is False:  # measuring has ended
        watcher.fault = "nobody supervises it"
    inherited.callback(watcher.stop, 0)
    _mark_steps()
    wrapt.register_post_import_hook(watcher.guarded()(lambda _: watcher.attach()), "torch")


@functools.cache
def _mark_steps() -> None:
    for (module, owner, method), kind in _MARKS.items():
        holder = getattr(import_module(module), owner)
        setattr(holder, method, _counted(getattr(holder, method), kind))
    time.sleep = _Builtin(_counted(time.sleep, _PAUSES))


class _Builtin(staticmethod):  # type: ignore[type-arg]
    """Stands in for a built-in function: it does not bind as a method, and is pickled by name."""

    def __reduce__(self) -> str:
        return self.__func__.__name__


def _counted(function: Callable[..., Any], kind: StepKind) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        value = function(*args, **kwargs)
        # Other threads only carry the messages, and a child without torch is left to the supervisor.
        if _watchers[0].is_attached and threading.current_thread() is threading.main_thread():
            _watchers[0].count(kind)
        return value

    return call
