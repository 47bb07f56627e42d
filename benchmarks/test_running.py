"""What a command's armed job pays, and how long `memleak holders` pauses a process."""

import subprocess
import sys
from statistics import mean, median

import pytest
from commands import MEMLEAK, Command, report, run_in_slices
from test_overhead import SMALL_SCRIPT

# Half of the objects are instances, a tenth are tensors, and the rest are lists. It prints its longest pause.
LARGE_PROCESS = """
import select, sys, time, torch

class Row:
    def __init__(self):
        self.value = 0

rows = [Row() for _ in range(500_000)]
lists = {key: [key] for key in range(400_000)}
tensors = [torch.ones(1) for _ in range(100_000)]
while True:
    print(flush=True)
    last, lost = time.monotonic(), []
    while not select.select([0], [], [], 0.005)[0]:
        lost.append(-last + (last := time.monotonic()))
    input()
    print(max(lost), sum(gap for gap in lost if gap > 0.05), flush=True)
"""


def test_an_armed_job_against_a_watched_script(benchmark, tmp_path):
    (script := tmp_path / "train.py").write_text(SMALL_SCRIPT)
    commands, times = (
        (Command(MEMLEAK, "watch", sys.executable, script), Command(MEMLEAK, "watch", script)),
        [],
    )
    benchmark.pedantic(lambda: times.append(run_in_slices(*commands)), rounds=3)
    armed, watched = map(mean, zip(*times, strict=True))
    report(
        benchmark,
        ratio=round(armed / watched, 3),
        seconds=round(armed, 2),
        reference_seconds=round(watched, 2),
    )
    assert armed / watched <= 1.02  # which is the noise of the method


@pytest.mark.parametrize("launcher", [[], ["-m", "memleak", "watch"]], ids=["plain", "watched"])
def test_the_pause_of_holders_in_a_million_objects(benchmark, tmp_path, launcher):
    (script := tmp_path / "large.py").write_text(LARGE_PROCESS)
    pipe, pauses = subprocess.PIPE, []
    with subprocess.Popen([sys.executable, *launcher, script], stdin=pipe, stdout=pipe, bufsize=0) as process:

        def ask():
            process.stdout.readline()
            listed = subprocess.check_output([sys.executable, "-m", "memleak", "holders", str(process.pid)])
            assert b"tensors (list, 100,000 items)" in listed
            process.stdin.write(b"\n")
            pauses.append([*map(float, process.stdout.readline().split())])

        try:
            benchmark.pedantic(ask, rounds=5)
        finally:
            process.terminate()
    longest, total = map(median, zip(*pauses, strict=True))
    report(benchmark, longest_seconds=round(longest, 2), total_seconds=round(total, 2))
    assert total < 2
