"""Measures each bug in both releases with torch.profiler and the collector, and nothing of memleak's.

These figures chose the cases and set their limits. Usage: confirm.py [CASE...]
"""

import gc
import importlib
import inspect
import json
import os
import random
import subprocess
import sys
import time

import releases

WARMUP, STEPS = 20, 40


def measure(name: str) -> dict[str, float]:
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    sys.path.insert(0, str(releases.WORKLOADS))
    module = importlib.import_module(name)

    def mark(label: str) -> None:
        with torch.profiler.record_function(f"mark:{label}"):
            pass

    def live_objects() -> int:
        gc.collect()
        return len(gc.get_objects())

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        workload = module.workload()
        step = workload.__next__ if inspect.isgenerator(workload) else workload
        for _ in range(WARMUP):
            step()
        objects = live_objects()
        gc.disable()
        start = time.monotonic()
        for number in range(STEPS):
            mark(f"step {number}")
            step()
        seconds = time.monotonic() - start
        mark("ran")
        objects = live_objects() - objects
        mark("collected")
        del workload, step
        gc.collect()
        mark("dropped")

    live, at, rise, base = 0, {}, 0, None
    for event in sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            live += event.nbytes()
            rise = rise if base is None else max(rise, live - base)
        elif event.name().startswith("mark:"):
            at[event.name().removeprefix("mark:")] = live
            base = live if event.name().startswith("mark:step") else None
    return {
        "bytes_per_step": round((at["collected"] - at["step 0"]) / STEPS),
        "uncollected_bytes_per_step": round((at["ran"] - at["step 0"]) / STEPS),
        "objects_per_step": round(objects / STEPS, 1),
        "retained_bytes": at["dropped"],
        "step_peak_bytes": rise,
        "profiled_ms": round(1000 * seconds / STEPS, 1),
    }


def main(*names: str) -> None:
    for case in releases.load(names):
        for side in releases.SIDES:
            command = [sys.executable, __file__, "--here", case.name]
            done = subprocess.run(command, env=case.environment(side), capture_output=True, text=True)
            last = (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]
            print(case.name, getattr(case, side)[0], last, flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        print(json.dumps(measure(sys.argv[2])), flush=True)
        os._exit(0)  # unloading torch takes longer than the measurement
    main(*sys.argv[1:])
