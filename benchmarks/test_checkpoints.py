"""`memleak inspect` against `torch.load`, and how it scales. Each figure is for a whole process."""

import subprocess
import sys
import time

import pytest
import torch

MIB, GIB = 2**20, 2**30
ROUNDS = 5
# The child reports its own peak: `ru_maxrss` would start from this process's, which has torch in it.
REPORT_PEAK = """
import atexit, re, sys
status = lambda: open("/proc/self/status").read()
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", status())[1], file=sys.stderr))
"""
MEMLEAK = "from memleak.cli import main; main()"
LOAD = "import torch; torch.load(sys.argv[1], weights_only=True)"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")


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


def compare(benchmark, measured, reference, rounds=ROUNDS):
    """Run the two in turns, so that a busy machine slows both alike, and return the ratio of times."""
    benchmark.pedantic(measured, setup=reference, rounds=rounds)
    benchmark.extra_info.update(
        seconds=round(measured.seconds, 3),
        peak_mib=round(measured.peak_bytes / MIB, 1),
        reference_seconds=round(reference.seconds, 3),
        reference_peak_mib=round(reference.peak_bytes / MIB, 1),
    )
    print(f"\n{benchmark.name}: {benchmark.extra_info}")
    return measured.seconds / reference.seconds


@pytest.fixture
def save(tmp_path):
    """Saves a state. `hollow` leaves holes for the data, so that 10 GiB needs neither disk nor memory."""

    def write(name, state, hollow=False):
        with torch.serialization.skip_data() if hollow else torch.no_grad():
            torch.save(state, tmp_path / name)
        return tmp_path / name

    yield write
    for path in tmp_path.iterdir():
        path.unlink()


def weights(count, total_bytes, make=torch.empty):
    return {f"layers.{index}.weight": make(total_bytes // count // 4) for index in range(count)}


def test_inspect_against_torch_load(benchmark, save):
    path = save("1gib.pt", weights(256, GIB, torch.ones))
    inspect = Command(MEMLEAK, "inspect", path)
    assert compare(benchmark, inspect, Command(LOAD, path)) < 1 / 5
    assert inspect.peak_bytes < 60 * MIB


@pytest.mark.parametrize("shape", ["256 tensors", "one column"])
def test_10_gib_costs_no_more_than_1_mib(benchmark, save, tmp_path, shape):
    def state(total_bytes):
        if shape == "256 tensors":
            return weights(256, total_bytes)
        storage = torch.UntypedStorage.from_file(str(tmp_path / f"backing{total_bytes}"), True, total_bytes)
        return {"column": torch.empty(0).set_(storage).view(-1, 64)[:, 3]}

    large, small = (
        Command(
            MEMLEAK, "inspect", save(f"{size}.pt", state(size), hollow=True), exit_code=shape == "one column"
        )
        for size in (10 * GIB, MIB)
    )
    assert compare(benchmark, large, small) < 1.5
    assert large.peak_bytes < small.peak_bytes + 2 * MIB


@pytest.mark.parametrize("storages", ["one each", "one shared"])
def test_100_000_tensors_cost_ten_times_10_000(benchmark, save, storages):
    def state(count):
        if storages == "one each":
            return weights(count, 64 * count)
        return {f"layers.{index}.weight": row for index, row in enumerate(torch.ones(count, 16))}

    many, fewer = (
        Command(MEMLEAK, "inspect", save(f"{count}.pt", state(count))) for count in (100_000, 10_000)
    )
    assert compare(benchmark, many, fewer, rounds=3) < 15
    assert many.peak_bytes < 10 * fewer.peak_bytes


def test_compact_against_load_and_save(benchmark, save, tmp_path):
    path = save(
        "1gib.pt", {key: value[: len(value) // 2] for key, value in weights(256, GIB, torch.ones).items()}
    )
    clone = (
        "import torch; torch.save({k: v.clone() for k, v in torch.load(sys.argv[1]).items()}, sys.argv[2])"
    )
    compact = Command(MEMLEAK, "compact", path, tmp_path / "compact.pt")
    compare(benchmark, compact, Command(clone, path, tmp_path / "cloned.pt"), rounds=3)
    assert compact.peak_bytes < 60 * MIB
