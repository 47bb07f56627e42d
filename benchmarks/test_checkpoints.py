"""`memleak inspect` against `torch.load`, and how it scales. Each figure is for a whole process."""

import pytest
import torch
from commands import GIB, MEMLEAK, MIB, Command, compare

LOAD = "import torch; torch.load(sys.argv[1], weights_only=True)"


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
