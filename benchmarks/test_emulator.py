"""What a training step costs on the emulated GPU."""

import contextlib
import json
import math
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
from commands import GIB, MIB, REPORT_PEAK, report

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="the emulator needs a CUDA build of torch")
EMULATE = [sys.executable, "-m", "memleak", "emulate", "--gpu", "h100"]


def train(*arguments):
    """Return the figures that llama.py prints, and the peak of its process."""
    program = f"{REPORT_PEAK}\nimport llama; llama.main(*sys.argv[1:])"
    command = [*EMULATE, sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, check=True)
    kib = re.findall(r"^\d+$", done.stderr, re.MULTILINE)[-1]
    return json.loads(done.stdout) | {"on_host": 1024 * int(kib), "skipped": "skipped" in done.stderr}


def test_an_8b_llama(benchmark):
    found = benchmark.pedantic(train, ("8b", 12, "cuda"), rounds=1)
    report(
        benchmark,
        seconds=round(found["cuda"], 3),
        host_mib=found["on_host"] // MIB,
        card_gib=round(found["on_card"] / GIB, 1),
    )
    assert found["on_card"] > 4 * 2 * found["parameters"] > 64e9  # weights, gradients and AdamW's two moments
    assert found["cuda"] < 0.5 and found["on_host"] < 1.5 * GIB


@pytest.mark.parametrize(("size", "steps"), [("small", 20), ("tiny", 200)])
def test_a_small_llama_with_real_values(benchmark, size, steps):
    found = benchmark.pedantic(train, (size, steps, "cuda", "cpu"), rounds=1)
    report(benchmark, ratio=round(found["cuda"] / found["cpu"], 2), cpu_ms=round(1000 * found["cpu"], 1))
    assert not found["skipped"] and found["cuda"] / found["cpu"] <= 1.5


def watch_with_peak(*arguments):
    """Return the output of `memleak watch`, and the most that its processes held together."""
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, "-m", "memleak", "watch", *map(str, arguments)]
        process, peak = psutil.Popen(command, cwd=Path(__file__).parent, stdout=output), 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children(True))))
            time.sleep(0.1)
        output.seek(0)
        return output.read(), peak


@pytest.mark.parametrize("world_size", [8, 1024])
def test_an_8b_llama_under_fsdp2(benchmark, tmp_path, world_size):
    options = ["--gpu", "h100", "--world-size", world_size, "--breakdown", "--warmup", 1]
    arguments = (*options, "--json", tmp_path / "result.json", "sharded.py", 4)
    output, on_host = benchmark.pedantic(watch_with_peak, arguments, rounds=1)
    (result,) = json.loads((tmp_path / "result.json").read_text())["results"]
    found, seconds = result["breakdown"]["categories"], benchmark.stats["max"]
    report(benchmark, seconds=round(seconds, 1), host_mib=on_host // MIB, **found)
    # FSDP2 splits each float32 parameter by rows, and rank 0 gets the largest share.
    shapes = json.loads(output)
    shard = sum(4 * math.ceil(rows / world_size) * math.prod(rest) for rows, *rest in shapes)
    assert sum(map(math.prod, shapes)) > 8e9
    assert (found["parameters"], found["optimizer"]) == (shard, 2 * shard)
    assert seconds < 60 and on_host < 2 * GIB
