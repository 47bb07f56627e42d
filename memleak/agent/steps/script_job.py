"""The task of a watched script's process."""

import ast
import functools
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import wrapt

from memleak.agent.failures import failure_of
from memleak.agent.steps import step_on
from memleak.agent.steps.children import follow_children, inherited
from memleak.agent.steps.evaluation import Evaluations
from memleak.agent.steps.imports import delay_collections
from memleak.agent.steps.script import Script, end_with, locate
from memleak.agent.steps.watcher import StopScript, Watcher
from memleak.agent.supervised import open_capture, refuse
from memleak.capture.file import Capture
from memleak.capture.folder import Folder
from memleak.capture.records import Child, Plan, Role, Status, Stop
from memleak.model.results import UNDECIDED, Result
from memleak.system.errors import UsageError
from memleak.system.faults import announce_fault, describe_fault

if TYPE_CHECKING:
    from memleak.agent.session import Session


def run_script(plan: Plan, folder: Folder | None, arguments: Sequence[str], is_module: bool) -> None:
    """Run the script to its end, however that comes, and complete its capture. Python then exits as usual.

    Without a `folder`, it runs unmeasured.
    """
    capture, pid = None, os.getpid()
    try:
        capture = open_capture(plan, folder) if folder else None
    except Exception as fault:
        announce_fault(describe_fault(fault))
    try:
        script = locate(plan.name, arguments, is_module=is_module)
        tree = script.parse()
        watcher = _watch(capture, folder, script, tree) if capture and folder else None
    except UsageError as problem:
        if capture is None:
            sys.exit(f"memleak: {problem}")
        refuse(capture, str(problem))
        return
    error: BaseException | None = None
    try:
        script.run(tree)
    except BaseException as raised:
        if os.getpid() != pid:
            raise
        error = raised
    if capture and watcher and os.getpid() == pid:  # and not a child that the script forked
        _finish(capture, watcher, error)
    if error is not None and not isinstance(error, StopScript):
        end_with(error)


def _watch(capture: Capture, folder: Folder, script: Script, tree: ast.Module) -> Watcher:
    plan = capture.plan
    class_name = step_on.instrument(plan.step_on, tree, script.file) if plan.step_on else None
    watcher = Watcher(lambda: _open_session(capture), plan.step_on, class_name)
    watcher.capture = capture
    watcher.evaluations = Evaluations(functools.partial(_open_evaluation, watcher, folder))
    inherited.callback(watcher.evaluations.close)
    inherited.callback(watcher.stop, 0)
    try:
        follow_children(plan, folder)
        if plan.settings.device not in ("auto", "cpu"):
            watcher.start()
    except UsageError:
        raise
    except Exception as fault:
        watcher.give_up(fault)
    # No sooner, so that the script can set its environment before torch reads it.
    start = functools.partial(_start, watcher, "torch" in sys.modules)
    wrapt.register_post_import_hook(watcher.guarded()(start), "torch")
    delay_collections()
    return watcher


def _start(watcher: Watcher, had_torch: bool, _: object) -> None:
    if not (watcher.is_attached or watcher.fault):
        from memleak.agent.probes import registry

        registry.cpu_probe(may_have_tensors=had_torch)  # which spares a search of all objects
        watcher.start()


def _open_session(capture: Capture) -> "Session":
    from memleak.agent.probes import registry
    from memleak.agent.session import Session

    device = capture.plan.settings.device
    # Under `auto`, asking for a GPU now would fix CUDA_VISIBLE_DEVICES too early.
    return inherited.enter_context(Session(capture, "cpu" if device == "auto" else registry.activate(device)))


def _open_evaluation(watcher: Watcher, folder: Folder, name: str, shared_depth: int) -> "Session":
    from memleak.agent.session import Session

    assert watcher.session is not None
    watcher.session.interrupt_diagnosis()
    plan, now = watcher.session.plan, time.monotonic_ns()
    settings = replace(plan.settings, steps=None, limits={})
    status = Status(Result(plan.name, UNDECIDED), child=Child(name, "evaluation", now, shared_depth))
    own = Plan(plan.name, settings, plan.subject, Role.EVALUATION, rank=plan.rank)
    capture = folder.new_capture(own, status, f"child-{os.getpid()}-{now}.capture")
    return Session(capture, watcher.session.status.facts.device or "cpu")


def _finish(capture: Capture, watcher: Watcher, error: BaseException | None) -> None:
    stop = Stop.INTERRUPTED if isinstance(error, KeyboardInterrupt) else Stop.FAILED
    if error is None or isinstance(error, StopScript) or (isinstance(error, SystemExit) and not error.code):
        stop = Stop.ENDED
    with watcher.guarded():
        watcher.stop(60)
        if error and stop is Stop.FAILED:
            capture.status.failure = failure_of(error)
        if watcher.session and not watcher.fault:
            if watcher.evaluations:
                watcher.evaluations.finish(stop, error)
            watcher.session.finish(stop, error)
    with watcher.guarded():
        inherited.close()
    with watcher.guarded():
        capture.finish()
