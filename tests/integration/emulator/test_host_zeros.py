"""Absent weights and unknown values take no memory of the host and no disk, and real values stay right."""

import ctypes
import json
import sys

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import memleak as command
from support import write

pytestmark = pytest.mark.emulator

MIB = 1 << 20
SIDE = 8192  # of a square of 128 MiB, which is too large to be computed


@pytest.fixture(autouse=True)
def has_had_zeros():
    ctypes.CDLL(None).memleak_emulator_spare_zeros()


@pytest.fixture
def absent(tmp_path):
    entry = {"dtype": "BF16", "shape": [SIDE, SIDE], "data_offsets": [0, 2 * SIDE * SIDE]}
    header = json.dumps({"weight": entry}).encode().ljust(128)
    (tmp_path / "absent.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    return load_file(tmp_path / "absent.safetensors")["weight"]


def resident():
    return psutil.Process().memory_info().rss


MOVES = {
    "cast": lambda weight: weight.float(),
    "clone": lambda weight: weight.clone(),
    "transpose": lambda weight: weight.t().contiguous(),
    "columns": lambda weight: weight[:, : SIDE // 2].contiguous(),
    "flatten": lambda weight: torch.cat(
        [weight.flatten(), torch.ones(5).bfloat16(), weight.flatten()]
    ).clone(),
    "side by side": lambda weight: torch.cat([weight, weight], -1),
    "stack": lambda weight: torch.stack([weight, weight]),
    "pad": lambda weight: torch.nn.functional.pad(weight.flatten(), [0, 3]),
    "zeros": lambda weight: weight.new_zeros(SIDE, SIDE),
    "storage": lambda weight: weight.untyped_storage().clone(),
    "pin": lambda weight: weight.pin_memory().float(),
    "to the card": lambda weight: [part.to("cuda", torch.float32) for part in weight.chunk(128)],
    "and back": lambda weight: (weight.cuda() + 1).cpu(),
    "back with a cast": lambda weight: (weight.cuda() + 1).t().to("cpu", torch.float32),
    "back to pinned": lambda weight: (weight.cuda() + 1).to("cpu", non_blocking=True),
}


@pytest.mark.parametrize("name", MOVES)
def test_a_move_takes_next_to_no_memory(absent, name):
    MOVES[name](absent[:128].clone())  # which loads the code
    before = resident()
    moved = MOVES[name](absent)
    assert resident() - before < absent.nbytes / 8, type(moved)


TARGETS = {
    "private": lambda size, dtype: torch.ones(size, dtype=dtype),
    "shared": lambda size, dtype: torch.ones(size, dtype=dtype).share_memory_(),
    "pinned": lambda size, dtype: torch.ones(size, dtype=dtype).pin_memory(),
}
DTYPES = st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.int64])
LENGTH = MIB + 777


@settings(max_examples=40, deadline=None)
@given(
    places=st.lists(st.integers(0, LENGTH - 1) | st.sampled_from([0, LENGTH - 1]), max_size=4),
    dtypes=st.tuples(DTYPES, DTYPES),
    kinds=st.tuples(st.sampled_from(list(TARGETS)), st.sampled_from(list(TARGETS))),
    step=st.sampled_from([1, 1, 2]),
)
def test_a_copy_has_each_value_and_leaves_its_neighbours_alone(places, dtypes, kinds, step):
    source = TARGETS[kinds[0]](LENGTH + 3, dtypes[0])[3:].zero_()
    source.view(-1)[places] = 7
    whole = TARGETS[kinds[1]](step * LENGTH + 10, dtypes[1])
    target = whole[5:-5:step].copy_(source)
    assert target.nonzero().flatten().tolist() == sorted(set(places))
    assert whole.sum(dtype=torch.float64) == whole.numel() - LENGTH + 7 * len(set(places))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_cat_joins_zeros_and_values(axis):
    parts = [torch.zeros(600, 600), torch.rand(600, 600).t(), torch.zeros(600, 600), torch.rand(600, 600)]
    assert torch.equal(torch.cat(parts, axis), torch.cat(parts, axis, out=torch.empty(0)))
    assert torch.cat([parts[0], parts[1].double()], axis).dtype == torch.float64
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        torch.cat([parts[0], torch.zeros(5, 5)], axis)


def test_a_zero_that_is_not_zero_bytes_is_kept():
    assert torch.empty(MIB).fill_(-0.0).clone().signbit().all()
    assert torch._neg_view(torch.zeros(MIB)).clone().signbit().all()


def test_a_mapped_file_is_zero_only_in_its_holes(tmp_path):
    with (tmp_path / "data").open("wb") as file:
        file.seek(2 * MIB)
        file.write(b"\1" * MIB)
        file.truncate(5 * MIB)

    def mapped():
        return torch.from_file(str(tmp_path / "data"), shared=False, size=5 * MIB, dtype=torch.uint8)

    assert mapped().clone().view(5, MIB).sum(1).tolist() == [0, 0, MIB, 0, 0]
    changed = mapped()
    changed[MIB] = 3
    assert changed.clone().sum() == MIB + 3 and not changed.zero_().any()
    orphan = mapped()
    (tmp_path / "data").unlink()
    assert orphan.clone().sum() == MIB


def test_a_save_of_real_zeros_loads_as_it_was(tmp_path):
    save_file({"zeros": torch.zeros(MIB), "ones": torch.ones(MIB)}, tmp_path / "real.safetensors")
    loaded = load_file(tmp_path / "real.safetensors")
    assert [loaded[name].double().sum() for name in ("zeros", "ones")] == [0, MIB]


def emulated(tmp_path, script, *options):
    path = write(tmp_path / "job.py", script)
    done = command("emulate", "--gpu", "h100", *options, sys.executable, path, cwd=tmp_path)
    assert done.code == 0, done.err
    return json.loads(done.out.splitlines()[-1])


@pytest.mark.slow
def test_a_save_of_unknown_values_takes_no_memory_or_disk_and_loads_again(tmp_path):
    script = """
        import json, os, resource, torch
        from safetensors.torch import load_file, save_file

        def peak():
            return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

        def through_a_stream(state, path):
            with open(path, "wb") as file:
                torch.save(state, file)

        real = torch.arange(1000.0)
        model = torch.nn.Linear(16384, 8192, device="cuda")
        ways = [
            (torch.save, torch.load),
            (through_a_stream, lambda path: torch.load(path, mmap=True)),
            (save_file, load_file),
        ]
        before, disk = peak(), 0
        for number, (save, load) in enumerate(ways):
            state = {name: one.cpu() for name, one in model.state_dict().items()}
            save(state | {"flat": torch.cat([real, state["weight"].flatten(), real])}, f"{number}.pt")
            disk += 512 * os.stat(f"{number}.pt").st_blocks
            loaded = load(f"{number}.pt")
            flat = loaded.pop("flat").clone()
            assert torch.equal(flat[:1000], real) and torch.equal(flat[-1000:], real)
            model.load_state_dict(loaded)

        with open("over", "w+b", buffering=0) as file:  # zeros must replace data, and lengthen the file
            file.write(b"x" * 3_000_000)
            file.seek(1)
            assert file.write(bytes(5_000_000)) == 5_000_000 and file.tell() == 5_000_001
            file.seek(0)
            into = bytearray(b"y" * 6_000_000)
            assert file.readinto(into) == file.tell() == 5_000_001
            assert into == b"x" + bytes(5_000_000) + b"y" * 999_999
        print(json.dumps([model.weight.nbytes, peak() - before, disk]))
    """
    weights, memory, disk = emulated(tmp_path, script)
    assert memory < weights / 4 and disk < weights / 100


@pytest.mark.slow
def test_an_exact_run_keeps_its_pages(tmp_path):
    script = """
        import psutil, torch

        torch.ones(1, device="cuda")
        before = psutil.Process().memory_info().rss
        zeros = torch.zeros(1 << 26, dtype=torch.uint8)
        print(psutil.Process().memory_info().rss - before)
    """
    assert emulated(tmp_path, script) >= 60 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_trainer_shards_and_saves_absent_weights_in_less_memory_than_they_would_take(tmp_path, version):
    config = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 4}
    assert (
        command("weights", write(tmp_path / "llama.json", json.dumps(config)), tmp_path / "model").code == 0
    )
    script = f"""
        import json, resource, torch
        from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

        arguments = TrainingArguments(
            "out", per_device_train_batch_size=1, max_steps=1, bf16=True, report_to="none",
            fsdp=True, fsdp_config={{"version": {version}}}, save_only_model=True,
        )
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        model = AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16, use_kernels=False)
        weights = 2 * model.num_parameters()
        rows = [{{"input_ids": torch.arange(64), "labels": torch.arange(64)}}] * 8
        Trainer(model, arguments, train_dataset=rows).train()
        print(json.dumps([weights, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)]))
    """
    weights, memory = emulated(tmp_path, script, "--world-size", "8")
    assert weights > 2e9 and memory < weights / 2
