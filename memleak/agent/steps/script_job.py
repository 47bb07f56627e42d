"""The task of a watched script's process."""

import ast
import os
import sys
from collections.abc import Sequence

import wrapt

from memleak.agent.steps import step_on
from memleak.agent.steps.children import follow_children
from memleak.agent.steps.imports import delay_collections
from memleak.agent.steps.program import MeasuredProgram
from memleak.agent.steps.script import Script, end_with, locate
from memleak.agent.steps.watcher import StopScript
from memleak.agent.supervised import open_capture, refuse
from memleak.capture.file import Capture
from memleak.capture.folder import Folder
from memleak.capture.job import Job
from memleak.capture.records import Plan
from memleak.system.errors import UsageError
from memleak.system.faults import announce_fault, describe_fault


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
        program = _watch(plan, capture, folder, script, tree) if capture and folder else None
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
    if program:
        program.after_main(error)
    if error is not None and not isinstance(error, StopScript):
        end_with(error)


def _watch(plan: Plan, capture: Capture, folder: Folder, script: Script, tree: ast.Module) -> MeasuredProgram:
    class_name = step_on.instrument(plan.step_on, tree, script.file) if plan.step_on else None
    program, had_torch = MeasuredProgram(capture, folder, class_name, may_raise=True), "torch" in sys.modules
    try:
        has_programs = plan.rank is None and not plan.has_reduced_card
        follow_children(Job(plan, folder, folder, has_programs))
        if plan.settings.device not in ("auto", "cpu"):
            program.watcher.start()
    except UsageError:
        raise
    except Exception as fault:
        program.watcher.give_up(fault)
    # No sooner, so that the script can set its environment before torch reads it.
    wrapt.register_post_import_hook(lambda _: program.start(had_torch=had_torch), "torch")
    delay_collections()
    return program
