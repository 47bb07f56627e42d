"""What protecting a program's files costs it."""

import shutil
import sys
from statistics import median

import pytest
import torch
from commands import MEMLEAK, Command, report, run_in_slices

FILES = 10_000
SCRIPT = f"""
import os, sys, torch
os.chdir(sys.argv[1])
torch.ones(2**25, device="cuda")  # too large to compute, so the run is undone
for number in range({FILES}):
    with open(f"data/{{number}}") as file:
        file.read()
torch.save(torch.ones(2**28), "last.pt")
"""


@pytest.mark.skipif(not torch.version.cuda, reason="the emulator needs a CUDA build of torch")
@pytest.mark.parametrize("replaces", [False, True], ids=["new", "replaced"])
def test_the_undo_log_against_writing_through(benchmark, tmp_path, monkeypatch, replaces):
    monkeypatch.chdir(tmp_path)
    flags, ratios, times = {"logged": [], "unlogged": ["--write-files"]}, [], []
    for name in flags:
        (tmp_path / name / "data").mkdir(parents=True)
        if replaces:
            torch.save(torch.ones(2**28), tmp_path / name / "last.pt")
        for number in range(FILES):
            (tmp_path / name / "data" / str(number)).write_text("a sample")
    python = [sys.executable, "-c", SCRIPT]
    commands = [Command(MEMLEAK, "emulate", "--gpu", "t4", *flags[name], *python, name) for name in flags]

    def both():
        logged, unlogged = run_in_slices(*commands)
        (set_aside,) = tmp_path.glob(".memleak-*")
        shutil.rmtree(set_aside)
        if not replaces:
            (tmp_path / "unlogged/last.pt").unlink()
        ratios.append(logged / unlogged)
        times.append(unlogged)

    benchmark.pedantic(both, rounds=9, warmup_rounds=1)
    report(benchmark, ratio=round(median(ratios), 3), reference_seconds=round(median(times), 2))
    assert median(ratios) <= 1.02
