"""What measuring costs a workload that passes, and what the diagnosis costs one that leaks."""

import subprocess
import sys
from pathlib import Path
from statistics import mean, median

import pytest
from commands import MEMLEAK, Command, report, run_in_slices

HERE = Path(__file__).parent
BURSTS = 256
FIXED_COST = """
import time, torch
for _ in range(2):
    start = time.perf_counter()
    import memleak
    memleak.check(lambda: None, device="cpu").raise_for_findings()
    print(time.perf_counter() - start)
"""
SMALL_SCRIPT = f"""
import sys, torch
sys.path.insert(0, {str(HERE)!r})
from loops import mlp
torch.set_num_threads(1)
step = mlp()
for _ in range(10_000):
    step()
"""
WHOLE_CHECKS = f"""
import sys, time, torch, memleak
sys.path.insert(0, {str(HERE)!r})
from loops import mlp
torch.set_num_threads(1)
step = mlp()
for _ in range(41):
    start = time.perf_counter()
    result = memleak.check(step, device="cpu")
    middle = time.perf_counter()
    for _ in range(result.warmup + result.steps):
        step()
    result.raise_for_findings()
    print((middle - start) / (time.perf_counter() - middle))
"""
LEAKING_SCRIPT = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel
torch.set_num_threads(1)
model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=16, n_embd=32, n_layer=2, n_head=2))
optimizer, kept = torch.optim.AdamW(model.parameters()), []
for _ in range(1500):
    tokens = torch.randint(256, (4, 16))
    output = model(tokens, labels=tokens)
    output.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    kept.append(output.{})
"""


class Loop:
    def __init__(self, workload, steps, *flags):
        self.steps, self.seconds = steps, 0
        arguments = [HERE / "loops.py", workload, "--steps", steps, "--burst", steps // BURSTS, *flags]
        self.process = subprocess.Popen(
            [sys.executable, *map(str, arguments)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )

    def burst(self):
        self.process.stdin.write(b"\n")
        self.seconds += float(self.process.stdout.readline())

    def seconds_per_step(self):
        self.process.communicate(b"\n")
        assert self.process.returncode == 0
        return self.seconds / self.steps


def in_turns(benchmark, measured, reference):
    """Return the ratio of the times per step. They hold every sample and review, from the first step on."""
    benchmark.pedantic(measured.burst, setup=reference.burst, rounds=BURSTS)
    cost, base = measured.seconds_per_step(), reference.seconds_per_step()
    report(benchmark, ratio=round(cost / base, 3), ms=round(1e3 * cost, 4), reference_ms=round(1e3 * base, 4))
    return cost / base


@pytest.mark.parametrize(("workload", "steps", "target"), [("mlp", 4096, 1.10), ("transformer", 1024, 1.02)])
def test_a_passing_check_against_the_bare_loop(benchmark, workload, steps, target):
    assert in_turns(benchmark, Loop(workload, steps, "--check"), Loop(workload, steps)) <= target


def test_a_whole_check_of_the_default_length(benchmark):
    """From its call to its result, against as many bare steps. The first also installs the probe."""
    output = benchmark.pedantic(subprocess.check_output, ([sys.executable, "-c", WHOLE_CHECKS],), rounds=1)
    ratio = median(map(float, output.split()[1:]))
    report(benchmark, ratio=round(ratio, 3))
    assert ratio <= 1.15


def test_the_fixed_cost_of_a_check(benchmark):
    """A whole adaptive check of an empty step: the first in a process, and a later one."""
    times = []

    def twice():
        times.append(list(map(float, subprocess.check_output([sys.executable, "-c", FIXED_COST]).split())))

    benchmark.pedantic(twice, rounds=3)
    first, later = map(min, zip(*times, strict=True))
    report(benchmark, first_seconds=round(first, 3), later_seconds=round(later, 3))
    assert later < first  # the probe is installed once


@pytest.mark.parametrize(
    ("code", "exit_code", "target"),
    [
        pytest.param(SMALL_SCRIPT, 0, 1.10, id="healthy"),
        pytest.param(LEAKING_SCRIPT.format("logits.detach()"), 1, 1.5, id="tensors"),
        pytest.param(LEAKING_SCRIPT.format("loss"), 1, 1.5, id="graphs"),
    ],
)
def test_watch_against_the_bare_script(benchmark, tmp_path, code, exit_code, target):
    script = tmp_path / "train.py"
    script.write_text(code)
    commands, times = (Command(MEMLEAK, "watch", script, exit_code=exit_code), Command(code)), []
    benchmark.pedantic(lambda: times.append(run_in_slices(*commands)), rounds=2)
    watched, bare = map(mean, zip(*times, strict=True))
    report(
        benchmark, ratio=round(watched / bare, 3), seconds=round(watched, 2), reference_seconds=round(bare, 2)
    )
    assert watched / bare <= target


# An empty step leaves only memleak's own cost, so nothing hides a rise in it.
def test_ten_times_the_steps(benchmark):
    assert in_turns(benchmark, Loop("empty", 40960, "--check"), Loop("empty", 4096, "--check")) <= 1.5


@pytest.mark.parametrize("workload", ["mlp", "empty"])
def test_ten_times_the_live_objects(benchmark, workload):
    many, fewer = (Loop(workload, 4096, "--check", "--objects", count) for count in (1_000_000, 100_000))
    assert in_turns(benchmark, many, fewer) <= 1.5
