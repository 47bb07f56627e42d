"""A breakdown on the emulated GPU, against torch's MemTracker on fake tensors."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import GIB, report

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="the emulator needs a CUDA build of torch")
EMULATE = [sys.executable, "-m", "memleak", "emulate", "--gpu", "a100-40gb"]


def explain(tool):
    command = [*EMULATE, sys.executable, Path(__file__).with_name("against_memtracker.py"), tool]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def test_an_8b_llama_with_lora(benchmark):
    ours, theirs = benchmark.pedantic(explain, ("memleak",), rounds=1), explain("memtracker")
    report(
        benchmark,
        times_faster=round(theirs["seconds"] / ours["seconds"], 1),
        seconds=round(ours["seconds"], 3),
        reference_seconds=round(theirs["seconds"], 3),
        rise_gib=round(ours["rise"] / GIB, 3),
        reference_rise_gib=round(theirs["rise"] / GIB, 3),
    )
    assert ours["rise"] == pytest.approx(theirs["rise"], rel=0.01)
    assert theirs["seconds"] / ours["seconds"] >= 20
