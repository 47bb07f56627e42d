"""Times whole processes against each other. It reads their peak memory from /proc, so it needs Linux."""

import os
import select
import signal
import subprocess
import sys
import time

MIB, GIB = 2**20, 2**30
ROUNDS = 5
SLICE_SECONDS = 0.05
# The child reports its own peak: `ru_maxrss` would start from this process's, which has torch in it.
REPORT_PEAK = """
import atexit, re, sys
status = lambda: open("/proc/self/status").read()
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status())[1], file=sys.stderr))
"""
MEMLEAK = "from memleak.cli import main; main()"


class Command:
    """A process that is run again and again, and keeps its best time and its highest peak."""

    def __init__(self, code, *args, exit_code=0):
        self.argv = [sys.executable, "-c", REPORT_PEAK + code, *map(str, args)]
        self.exit_code = exit_code
        self.seconds, self.peak_bytes = float("inf"), 0

    def __call__(self):
        start = time.perf_counter()
        child = subprocess.run(self.argv, capture_output=True, text=True)
        self.seconds = min(self.seconds, time.perf_counter() - start)
        assert child.returncode == self.exit_code, child.stdout + child.stderr
        self.peak_bytes = max(self.peak_bytes, 1024 * int(child.stderr.split()[-1]))


def run_in_slices(*commands):
    """Let commands and their children take short turns on one core. Return the seconds that each ran."""
    running, seconds = {}, dict.fromkeys(commands, 0)
    for command in commands:
        child = running[command] = subprocess.Popen(
            command.argv, stderr=subprocess.DEVNULL, start_new_session=True
        )
        os.killpg(child.pid, signal.SIGSTOP)
        os.sched_setaffinity(child.pid, {max(os.sched_getaffinity(0))})
    try:
        while running:
            for command, child in list(running.items()):
                end, start = os.pidfd_open(child.pid), time.perf_counter()
                os.killpg(child.pid, signal.SIGCONT)
                has_ended = select.select([end], [], [], SLICE_SECONDS)[0]
                os.killpg(child.pid, signal.SIGSTOP)
                seconds[command] += time.perf_counter() - start
                os.close(end)
                if has_ended:
                    assert running.pop(command).wait() == command.exit_code
    finally:
        for child in running.values():
            os.killpg(child.pid, signal.SIGKILL)
    return list(seconds.values())


def report(benchmark, **figures):
    benchmark.extra_info.update(figures)
    print(f"\n{benchmark.name}: {figures}")


def compare(benchmark, measured, reference, rounds=ROUNDS):
    """Run the two in turns, so that a busy machine slows both alike, and return the ratio of times."""
    benchmark.pedantic(measured, setup=reference, rounds=rounds)
    report(
        benchmark,
        ratio=round(measured.seconds / reference.seconds, 3),
        seconds=round(measured.seconds, 3),
        peak_mib=round(measured.peak_bytes / MIB, 1),
        reference_seconds=round(reference.seconds, 3),
        reference_peak_mib=round(reference.peak_bytes / MIB, 1),
    )
    return measured.seconds / reference.seconds
