"""How long `memleak fit` takes, and how many runs."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from commands import report

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="the emulator needs a CUDA build of torch")


def memleak(*arguments):
    command = [sys.executable, "-m", "memleak", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)


def fit(card, span, function):
    start = time.perf_counter()
    done = memleak("fit", "--gpu", card, "--vary", span, "--json", "-", f"lora.py:{function}")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["results"][0]["metrics"] | {"seconds": time.perf_counter() - start}


def test_an_8b_llama_with_lora_on_an_a100(benchmark):
    memleak("doctor", "--gpu", "a100-40gb")  # builds what is built once on a machine
    found = benchmark.pedantic(fit, ("a100-40gb", "batch_size=1..512", "train"), rounds=1)
    report(benchmark, seconds=round(found["seconds"], 1), runs=found["fit_runs"], fit=found["largest_fit"])
    assert found["seconds"] < 90 and found["fit_runs"] <= 6

    def run_plainly(batch_size):
        program = f"import lora; step = lora.train('cuda', {batch_size}); [step() for _ in range(20)]"
        return memleak("emulate", "--gpu", f"a100-40gb:{found['room_bytes']}", sys.executable, "-c", program)

    assert run_plainly(found["largest_fit"]).returncode == 0
    assert "torch.OutOfMemoryError" in run_plainly(found["largest_fit"] + 1).stderr


def test_the_number_of_runs(benchmark):
    spans = ("batch_size=1..512", "positions=128..65536:128")
    cases = [
        (card, span, name) for name in ("train", "train_whole") for span in spans for card in ("l4", "h100")
    ]
    runs = benchmark.pedantic(lambda: [fit(*case)["fit_runs"] for case in cases], rounds=1)
    report(benchmark, runs=runs, median=statistics.median(runs))
    assert statistics.median(runs) <= 7


def test_a_plan_for_an_8b_llama_under_sft_trainer(benchmark):
    pytest.importorskip("trl")
    start = time.perf_counter()
    done = benchmark.pedantic(memleak, ("fit", "--gpu", "rtx4090", "--json", "-", "sft.py"), rounds=1)
    seconds, result = time.perf_counter() - start, json.loads(done.stdout)["results"][0]
    report(benchmark, seconds=round(seconds), remedies=len(result["remedies"]), plan=result["plan"]["names"])
    assert done.returncode == 1 and result["plan"]["fits"] and seconds < 300
