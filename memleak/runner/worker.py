"""Does one job in a process of its own."""

import contextlib
import faulthandler
import os
import pickle
import random
import sys
import time
from pathlib import Path
from typing import Any

import torch

from memleak.devices import registry, sim
from memleak.model.errors import UsageError
from memleak.model.files import replacing
from memleak.model.results import Result
from memleak.runner import loading, ranks
from memleak.runner.board import Board, RankEnded
from memleak.runner.driving import NotAStep, describe_error, drive, result_after_error, user_traceback
from memleak.runner.jobs import STACK_SIGNAL, Job
from memleak.runner.session import Ballot, Plan, Session

_kept_alive: list[object] = []  # tearing a workload down can hang or crash, and would tell nothing


def work(job: Job) -> None:
    if job.has_ranks:
        ranks.launch(job, work_as_rank)
    else:
        work_as_rank(job)


def work_as_rank(job: Job) -> None:
    rank = int(os.environ["RANK"]) if job.has_ranks else 0
    board, pid = Board(job.file("board", rank)), os.getpid()
    stacks = job.file("stack", rank).open("w")  # open for as long as the process lives
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(STACK_SIGNAL, stacks, all_threads=True)
    job.file("pid", rank).write_text(str(pid))
    answer: object
    try:
        answer = _run(job, rank, board) if job.function else _list(job)
    except (UsageError, NotAStep) as error:
        answer = Result(job.name, "error", reason=str(error), bad_input=True)
    except BaseException as error:
        reason = f"{job.source.label} {describe_error(error)} (while it was imported)."
        answer = Result(job.name, "error", reason=reason, traceback=user_traceback(error))
    if os.getpid() == pid:  # a child that the workload forked may end up here too
        board.show_end()
        _send(job.file("answer", rank), answer)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    while job.has_ranks and os.getpid() == pid and getattr(answer, "verdict", None) != "error":
        time.sleep(1)  # leaving would break the others' last collectives, so the supervisor ends all ranks
    os._exit(0)  # threads and children that the workload left running must not hold it up


def _send(path: Path, answer: object) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(pickle.dumps(answer))


def _list(job: Job) -> object:
    device = registry.resolve(job.settings.device)
    if device == "sim":
        sim.register()
    return loading.select(loading.import_source(job.source), job.source)


def _seed(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)


def _run(job: Job, rank: int, board: Board) -> Result:
    settings = job.settings
    if missing := loading.unmet_requirement(job.mark.requires):
        return Result(job.name, "skipped", reason=missing)
    device = registry.resolve(settings.device, needs_device=job.mark.needs_device)
    if device == "sim":
        if reason := sim.unavailable_reason():
            return Result(job.name, "skipped", reason=f"It needs a second device. {reason}")
        sim.register()
    registry.cpu_probe()
    if job.has_ranks:
        device = ranks.join(job, rank, device)
    kind = device.partition(":")[0]
    if kind == "cuda" and kind not in job.by_device and settings.device == "auto":
        kind = "cpu"  # where a workload that leaves the GPU alone is judged
    settings = settings.updated(**job.by_device.get(kind, {}))
    torch.set_num_threads(settings.threads)
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
    job.file("device", rank).write_text(device)
    _seed(settings.seed)
    function = getattr(loading.import_source(job.source), job.function or "")
    folder = job.folder / "tmp_path"
    offered = {"device": torch.device("sim:0" if device == "sim" else device), "tmp_path": folder}
    arguments = loading.arguments_for(function, job.name, offered)
    _seed(settings.seed)

    everyone = [Board(job.file("board", other)) for other in job.ranks]

    def agree(ballot: Ballot) -> Ballot:
        wants, musts, waits = zip(*board.exchange(ballot, everyone), strict=True)
        return Ballot(any(wants), any(musts), min(waits))

    snapshot = job.snapshot
    if snapshot and job.has_ranks:
        snapshot = snapshot.with_stem(f"{snapshot.stem}-rank{rank}")
    plan = Plan(
        job.name,
        settings,
        device,
        folder=folder if "tmp_path" in arguments and rank == 0 else None,
        owns_process=True,
        snapshot=snapshot,
        agree=agree if job.has_ranks else None,
        on_pause=board.show_pause,
        on_verdict=lambda result: _send(job.file("provisional", rank), result),
    )
    return _measure(Session(plan), function, arguments, board)


def _measure(session: Session, function: Any, arguments: dict[str, Any], board: Board) -> Result:
    """The session is never closed, and the workload never freed: the process ends with the answer."""
    sampler, pid = session.sampler, os.getpid()
    track = sampler.tracks[session.plan.device]

    def after_step() -> None:
        if os.getpid() != pid:
            os._exit(0)
        board.show_step(sampler.step, track.live)

    try:
        workload = loading.require_steps(function(**arguments), session.plan.name)
        _kept_alive.append(workload)
        after_step()
        return drive(session, workload, after_step)
    except (UsageError, NotAStep):
        raise
    except RankEnded:
        return session.finish("another rank ended")
    except BaseException as error:
        if os.getpid() != pid:
            os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 0)
        board.show_end()
        return result_after_error(session, error)
