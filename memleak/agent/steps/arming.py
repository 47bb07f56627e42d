"""What a process does when it imports torch under memleak: it is measured as a program, or as a child."""

import multiprocessing
import os
import pkgutil
import sys
import threading
import time
from dataclasses import replace

from memleak.agent.failures import unhandled_error
from memleak.agent.steps import children, step_on
from memleak.agent.steps.imports import delay_collections
from memleak.agent.steps.program import MeasuredProgram
from memleak.capture.file import is_supervised
from memleak.capture.job import Job, inherited_job
from memleak.capture.records import Program, Status
from memleak.system.ranks import own_rank
from memleak.system.stacks import claim_as_user_code


def arm() -> None:
    job = None if children.is_armed() else inherited_job()
    if job is None or is_supervised(job.folder.path) is False:
        return
    for file in job.user_files:
        claim_as_user_code(file)
    is_fork_server = "multiprocessing.forkserver" in sys.orig_argv[-1]
    is_started_as_child = hasattr(multiprocessing.current_process(), "_inheriting") or bool(
        multiprocessing.parent_process()
    )
    if job.parent and (is_fork_server or is_started_as_child or not job.has_programs):
        children.follow_children(job)
        if is_started_as_child or not is_fork_server:
            children.watch_child(job, marks_waits=is_started_as_child)
    else:
        _measure_program(job)


def _measure_program(job: Job) -> None:
    plan, folder, rank = job.plan, job.folder.new_program(), own_rank()
    ranks = None if rank is None else int(os.environ["WORLD_SIZE"])
    if ranks and ranks > 1:
        plan = replace(plan, rank=rank, settings=replace(plan.settings, ranks=ranks))
    plan = replace(plan, name=_own_name(), subject="The script", is_command=False)
    plan = replace(plan, snapshot=plan.own_snapshot, checkpoints=None if plan.rank else plan.checkpoints)
    if file := getattr(sys.modules["__main__"], "__file__", None):
        claim_as_user_code(file)
    if job.preparation:
        pkgutil.resolve_name(job.preparation.function)(plan, *job.preparation.arguments)
    folder.dump_stacks_here()
    status = Status(
        plan.draft, program=Program(time.monotonic_ns(), job.parent.path.name if job.parent else None)
    )
    class_name = step_on.instrument_running(plan.step_on) if plan.step_on else None
    program = MeasuredProgram(folder.new_capture(plan, status), folder, class_name)
    # What a rank starts inherits its number, and is no rank of its own.
    children.follow_children(replace(job, parent=folder, has_programs=plan.rank is None))
    threading._register_atexit(lambda: program.after_main(unhandled_error()))  # type: ignore[attr-defined]
    program.start(had_torch=False)
    delay_collections()


def _own_name() -> str:
    """Return the script or module, as it would be typed."""
    words, first = sys.orig_argv, sys.argv[0]
    if spec := getattr(sys.modules["__main__"], "__spec__", None):
        return str(spec.name.removesuffix(".__main__"))
    if first == "-m":  # its package is still being imported
        return words[len(words) - len(sys.argv)].removeprefix("-m")
    if first in ("", "-", "-c"):
        return f"{os.path.basename(words[0])} {first}".strip()
    if os.path.isabs(first):
        return (
            first.removeprefix(os.path.join(os.getcwd(), ""))
            if first.endswith(".py")
            else os.path.basename(first)
        )
    return first
