"""Makes results out of what workers left behind, and names the rank that brought the others down."""

import dataclasses
import pickle
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memleak.analysis.ranks import blame
from memleak.model.results import Result
from memleak.model.stacks import is_harness_file, waits_for_other_ranks
from memleak.runner.board import Board
from memleak.runner.jobs import Job

_FRAME = re.compile(r'  File "(.+)", line (\d+) in (.+)')
_OUTPUT_LINES = 10


@dataclass(frozen=True)
class Ending:
    exit_code: int | None
    output: str
    cause: str | None = None  # set when the supervisor ended it
    is_hang: bool = False
    vanished: Sequence[int] = ()  # ranks that exited by themselves, without an answer


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def _load(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else None


def answers_of(job: Job, boards: Sequence[Board], ending: Ending) -> list[Any]:
    answers = [_load(job.file("answer", rank)) for rank in job.ranks]
    culprits = _culprits(job, boards, answers, ending)
    answers = [
        _result_of_dead(job, rank, boards[rank], ending) if answer is None else answer
        for rank, answer in enumerate(answers)
    ]
    if not isinstance(answers[0], Result):
        return answers
    lines = [line[:300] for line in ending.output.strip().splitlines()[-_OUTPUT_LINES:]]
    for rank, result in enumerate(answers):
        shows_output = result.verdict == "error" and not result.bad_input and rank in (culprits or [0])
        notes = ["\n".join(["Its last output:", *lines])] if lines and shows_output else []
        answers[rank] = dataclasses.replace(
            result, rank=rank if job.has_ranks else None, notes=result.notes + notes
        )
    return blame(answers, culprits, is_hang=ending.is_hang)


def _culprits(job: Job, boards: Sequence[Board], answers: Sequence[Any], ending: Ending) -> list[int]:
    """The others fail too once a rank is gone, so the first to go is the one to name."""
    if not job.has_ranks:
        return []
    silent = [rank for rank in job.ranks if answers[rank] is None and not boards[rank].ended_at]
    if died := [rank for rank in silent if job.file("exit", rank).exists()]:
        return died
    if ending.is_hang:
        return [rank for rank in silent if not _is_waiting(_read(job.file("stack", rank)))]
    if ending.vanished or (ending.cause is None and silent):
        return list(ending.vanished or silent)
    failed = [rank for rank in job.ranks if answers[rank] is not None and answers[rank].verdict == "error"]
    return [min(failed, key=lambda rank: boards[rank].ended_at)] if failed else []


def _is_waiting(dump: str) -> bool:
    return any(waits_for_other_ranks(file) for file, _, _ in _frames(dump)[:1])


def _frames(dump: str) -> list[tuple[str, str, str]]:
    """Return the frames of the thread that runs the workload, innermost first. It is dumped last."""
    return _FRAME.findall(re.split(r"^(?:Current t|T)hread 0x", dump, flags=re.MULTILINE)[-1])


def _traceback(dump: str) -> str | None:
    frames = _frames(dump)
    start = next(
        (
            i
            for i, (file, _, _) in enumerate(frames)
            if file.endswith(("driving.py", "worker.py", "loading.py")) and is_harness_file(file)
        ),
        len(frames),
    )
    lines = [
        f'  File "{file}", line {line}, in {name}'
        for file, line, name in reversed(frames[:start])
        if "<frozen" not in file
    ]
    return "\n".join(["Traceback (most recent call last):", *lines]) if lines else None


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"ended its process with exit code {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    if code == -signal.SIGKILL:
        return f"was killed by {name}, which is how the system ends a process when memory runs out"
    return f"crashed with {name} ({signal.strsignal(-code)})"


def _result_of_dead(job: Job, rank: int, board: Board, ending: Ending) -> Result:
    cause = None if rank in ending.vanished else ending.cause
    cause = cause or describe_exit(int(_read(job.file("exit", rank)) or ending.exit_code or 0))
    provisional: Result | None = _load(job.file("provisional", rank))
    step = board.step
    if provisional is not None and provisional.verdict == "fail":
        note = f"The workload {cause} after the verdict was reached, so the diagnosis may be incomplete."
        return dataclasses.replace(provisional, notes=[*provisional.notes, note])
    if job.function is None:
        when = "while it was imported"
    else:
        when = "during set-up or warm-up" if step is None or step < 0 else f"in step {step + 1}"
    device = _read(job.file("device", rank)) or None
    return Result(
        job.name,
        "error",
        device=device,
        steps=max(0, step or 0),
        warmup=job.settings.warmup,
        reason=f"The workload {cause} ({when}).",
        traceback=_traceback(_read(job.file("stack", rank))),
        series=board.series(device or "cpu"),
    )
