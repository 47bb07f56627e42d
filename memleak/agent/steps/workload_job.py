"""The task of a workload's process."""

import contextlib
import os
import pickle
import random
import signal
import sys
import tempfile
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from memleak.agent.failures import failure_of
from memleak.agent.probes import registry, sim
from memleak.agent.retention import Retention
from memleak.agent.session import Session
from memleak.agent.steps import loading, process_group
from memleak.agent.steps.children import follow_children, inherited
from memleak.agent.steps.script_job import run_script
from memleak.agent.steps.stepping import NotAStep, run_steps
from memleak.agent.steps.watcher import StopScript
from memleak.agent.supervised import open_capture, refuse
from memleak.capture.file import Capture
from memleak.capture.folder import Folder
from memleak.capture.job import Job as MeasuredJob
from memleak.capture.records import Plan, Stop
from memleak.system.errors import UsageError
from memleak.targets import Job

preload = registry.cpu_probe
_workloads: list[Any] = []  # one that has failed is never torn down, which can hang or crash
_CLOSING_SECONDS = 10


def work(plan: Plan, folder: Folder, job: Job) -> None:
    """Measure the job's function or, if it names none, list what its source selects."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # the first to go, when memory runs out
    # Whatever the workload leaves in temporary files goes with the job's folder.
    os.environ["TMPDIR"] = tempfile.tempdir = str(job.scratch / "t")
    capture, pid = open_capture(plan, folder), os.getpid()
    try:
        if job.function:
            _measure(capture, folder, job)
        else:
            registry.activate(plan.settings.device)
            marks = loading.select(loading.import_source(job.source), job.source)
            (job.scratch / "marks").write_bytes(pickle.dumps(marks))
    except (UsageError, NotAStep) as error:
        refuse(capture, str(error))
    except BaseException as error:
        if os.getpid() != pid:  # a child that the workload forked
            os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 0)
        capture.status.failure = capture.status.failure or failure_of(error)
    if os.getpid() == pid:
        capture.finish()
        while plan.rank is not None and not capture.status.failure:
            signal.pause()  # leaving would break the others' last collectives, so the supervisor ends all
    os._exit(0)  # threads and children that the workload left running must not hold it up


def work_on_script(plan: Plan, folder: Folder, home: Path, arguments: list[str], is_module: bool) -> None:
    """Run a script under a workload's conditions, so that two runs can be compared."""
    os.chdir(home)
    make_repeatable(plan)
    run_script(plan, folder, arguments, is_module)


def make_repeatable(plan: Plan) -> None:
    _seed(plan.settings.seed)
    torch.set_num_threads(plan.settings.threads)


def _seed(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)


def _prepare(plan: Plan, job: Job) -> tuple[Plan, str]:
    """Set this process up for the job. Return the plan as it applies on the device, and the device."""
    settings, needs_device = plan.settings, job.mark.needs_device
    device = registry.activate(settings.device, needs_device=needs_device)
    if plan.rank is not None:
        store, may_use_cpu = job.scratch / "group", settings.device == "auto" and not needs_device
        device = process_group.join(plan.rank, settings.ranks or 1, device, store, may_use_cpu=may_use_cpu)
    kind = device.partition(":")[0]
    if kind == "cuda" and kind not in job.by_device and settings.device == "auto":
        kind = "cpu"  # where a workload that leaves the GPU alone is judged
    settings = settings.updated(**job.by_device.get(kind, {}))
    torch.set_num_threads(settings.threads)
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
    return replace(plan, settings=settings), device


def _measure(capture: Capture, folder: Folder, job: Job) -> None:
    """The session is never closed: the process ends with the capture."""
    missing, choice = loading.unmet_requirement(job.mark.requires), capture.plan.settings.device
    is_needed = choice == "sim" or (job.mark.needs_device and not torch.cuda.is_available())
    if not missing and is_needed and (reason := sim.unavailable_reason()):
        missing = f"It needs a second device. {reason}"
    if missing:
        refuse(capture, missing, is_skipped=True)
        return
    plan, device = _prepare(capture.plan, job)
    follow_children(for_children := MeasuredJob(plan, folder, folder, has_programs=False))
    _seed(plan.settings.seed)
    function = getattr(loading.import_source(job.source), job.function or "")
    follow_children(for_children)  # which now learn of the workload's file
    torch_device = torch.device("sim:0" if device == "sim" else device)
    offered = {"device": torch_device, "tmp_path": job.scratch / "tmp_path"}
    arguments = loading.arguments_for(function, plan.name, offered, job.varied)
    capture.change_plan(replace(plan, checkpoints=None if plan.rank else arguments.get("tmp_path")))
    _seed(plan.settings.seed)
    retention = Retention()
    session = inherited.enter_context(Session(capture, device))
    session.retention = retention
    try:
        _workloads.append(loading.require_steps(function(**arguments), plan.name))
        run_steps(session, _workloads[0])
    except (UsageError, NotAStep):
        raise
    except StopScript:  # `fit` has run out of time in the middle of a step
        session.finish()
    except BaseException as error:
        if not session.is_closed:
            session.finish(Stop.FAILED, error)
        raise
    if not (session.is_closed or plan.has_reduced_card):
        session.measure_retained(_drop_workload)


def _drop_workload() -> None:
    def give_up(*_: object) -> None:
        raise TimeoutError(f"it took over {_CLOSING_SECONDS} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_CLOSING_SECONDS)
    try:
        if isinstance(_workloads[0], Generator):
            _workloads[0].close()
        _workloads.clear()
    finally:
        signal.alarm(0)
