"""Has each child of a measured process record a capture of its own, however it was started."""

import contextlib
import functools
import multiprocessing
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

import wrapt

from memleak.agent.listener import Listener
from memleak.agent.probes.collector import Collector, reveal_frozen_objects
from memleak.agent.step_kinds import Priority, StepKind
from memleak.agent.steps.watcher import Watcher
from memleak.capture.file import is_supervised
from memleak.capture.job import Job
from memleak.capture.orders import Action
from memleak.capture.records import Child, Plan, Role, Status
from memleak.model.results import UNDECIDED, Result
from memleak.system.stacks import claimed_files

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
_jobs: list[Job] = []  # the one that this process is part of


def is_armed() -> bool:
    return bool(_jobs)


def follow_children(job: Job) -> None:
    """Call in a measured process. A fork inherits the job, and any other child gets it in its environment."""
    reveal_frozen_objects()
    _jobs[:] = [replace(job, user_files=frozenset(claimed_files))]
    _jobs[0].export()
    end_in_forks()


@functools.cache
def end_in_forks() -> None:
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    with contextlib.suppress(Exception):  # another thread may have been in the middle of a sample
        inherited.close()
    if _jobs:
        Collector.freeze_inherited()
        # Whoever started the program that forks may be torch itself, whose compiler has workers too.
        watch_child(_jobs[0], marks_waits="torch/_inductor/" not in sys.argv[0] if sys.argv else True)


def watch_child(job: Job, *, marks_waits: bool) -> None:
    """Wait for this child's first step. Most children take none, so nothing is opened before.

    In one that `marks_waits`, each batch or task is a step, as long as no model runs.
    """
    parents_process, folder, outer = multiprocessing.current_process(), job.parent or job.folder, job.plan
    settings = replace(outer.settings, steps=None, device="auto")
    plan = Plan(outer.name, settings, outer.subject, Role.HELPER, rank=outer.rank)
    plan = replace(plan, counts_requests=outer.counts_requests, has_reduced_card=outer.has_reduced_card)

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
        session = inherited.enter_context(Session(capture, "cpu"))
        if plan.counts_requests:
            record = session.shortages.on_host_nearly_full
            Listener({Action.RECORD_HOST: lambda _: record(), Action.ATTACH: lambda _: folder.path}).start()
        return session

    def attach(_: object) -> None:
        from memleak.agent.out_of_memory import refusals

        watcher.attach()
        if not plan.has_reduced_card:  # a card may fill before the first step
            inherited.enter_context(
                refusals.telling(lambda *said: watcher.start().shortages.on_refusal(*said))
            )

    watcher = Watcher(open_session, plan)
    _watchers[:] = [watcher]
    if is_supervised(folder.path) is False:  # measuring has ended
        watcher.fault = "nobody supervises it"
    inherited.callback(watcher.unhook)
    inherited.callback(watcher.stop, 0)
    if marks_waits:
        _mark_steps()
    wrapt.register_post_import_hook(watcher.guarded()(attach), "torch")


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
