"""Runs one rival over the cases: imports torch once and forks for each case, as memleak does.

compare.py starts it in the rivals' environment as `driver.py TOOL ANSWERS_FILE`, with the jobs by name as
JSON on its standard input.
"""

import gc
import importlib
import inspect
import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch
from adapters import ADAPTERS, Answer, Step, repeat
from cleanup import SIGNALS, clean_up_on_signals

from memleak.supervisor.fork_server import kill_descendants

# Wide enough that only a runaway case is stopped, and no tool loses a verdict that it would reach.
MAX_SECONDS = 240
MAX_RESIDENT_BYTES = 4 * 2**30
MAX_PROCESSES = 256


@dataclass(frozen=True)
class Job:
    target: str  # FILE.py:function
    options: dict[str, Any]  # the adapter's
    path: list[str] = field(default_factory=list)  # folders that go first on the import path
    life: int = 0  # if set, the rival's call sets the workload up, takes this many steps and drops it


def set_up(job: Job, folder: Path) -> Step:
    """Gives the workload the device, thread count and seed that memleak gives it."""
    file, _, name = job.target.partition(":")
    torch.set_num_threads(1)
    random.seed(0)
    torch.manual_seed(0)
    sys.path[:0] = [str(Path(file).resolve().parent), *job.path]
    function = getattr(importlib.import_module(Path(file).stem), name)
    if job.path:  # as in main(), for what the libraries have added
        gc.collect()
        gc.freeze()
    (folder / "tmp_path").mkdir()
    offered = {"device": torch.device("cpu"), "tmp_path": folder / "tmp_path"}
    arguments = {key: offered[key] for key in inspect.signature(function).parameters}

    def start() -> Step:
        workload = function(**arguments)
        return workload.__next__ if inspect.isgenerator(workload) else workload

    return (lambda: repeat(start(), job.life)) if job.life else start()


def work(ask: Callable[..., Answer], job: Job, folder: Path) -> None:
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    try:
        answer = ask(set_up(job, folder), folder, **job.options)
    except Exception:
        answer = {"verdict": "error", "detail": traceback.format_exc()[-2000:]}
    answer["detail"] = answer.get("detail", "")[:2000]
    (folder / "answer.json").write_text(json.dumps(answer))


def supervise(pid: int) -> str | None:
    """Waits for the worker, and says what went wrong, if anything did."""
    worker, start = psutil.Process(pid), time.monotonic()
    checked = start
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        time.sleep(0.005)
        if time.monotonic() - checked < 0.25:  # listing processes is slow, and is charged to the tool
            continue
        checked = time.monotonic()
        if checked - start > MAX_SECONDS:
            return f"Stopped after {MAX_SECONDS} s."
        if worker.memory_info().rss > MAX_RESIDENT_BYTES:
            return f"Stopped above {MAX_RESIDENT_BYTES} resident bytes."
        if len(worker.children(recursive=True)) > MAX_PROCESSES:
            return f"Stopped above {MAX_PROCESSES} processes."
    code = os.waitstatus_to_exitcode(ended[1])
    return f"The worker ended with {code}." if code else None


def run_case(ask: Callable[..., Answer], job: Job) -> Answer:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if (pid := os.fork()) == 0:
            code = 1
            try:
                work(ask, job, folder)
                code = 0
            finally:
                os._exit(code)  # threads that the case left running must not hold it up
        try:
            trouble = supervise(pid)
        finally:
            kill_descendants()
        if trouble:
            answer = {"verdict": "error", "detail": trouble}
        else:
            answer = json.loads((folder / "answer.json").read_text())
    return {**answer, "wall_seconds": round(time.monotonic() - start, 2)}


def main(tool: str, answers_file: str) -> None:
    clean_up_on_signals()
    jobs = {name: Job(**job) for name, job in json.load(sys.stdin).items()}
    module, adapter = ADAPTERS[tool]
    importlib.import_module(module)
    # Both shorten the run, to the rivals' advantage. Each optimizer would otherwise import dynamo
    # again, and each of the rivals' many full collections would walk all of torch's objects.
    importlib.import_module("torch._dynamo")
    gc.collect()
    gc.freeze()
    Path(answers_file).write_text(json.dumps({name: run_case(adapter, job) for name, job in jobs.items()}))
    os._exit(0)  # unloading torch is no part of the tool's time


if __name__ == "__main__":
    main(*sys.argv[1:])
