import pickle

import numpy as np
import pytest
import torch
from checkpoint.samples import run, save_distributed, sliced, write_index
from safetensors.torch import save_file

import memleak
from memleak.checkpoints.inspection import inspect_folder
from memleak.settings import Settings

SHARDS = {"model-1.safetensors": {"a.w": torch.ones(8)}, "model-2.safetensors": {"b.w": torch.ones(4)}}


def found(folder):
    return {result.name.removeprefix(str(folder)): result for result in inspect_folder(folder, Settings())}


def write_deepspeed(folder, ranks=2):
    tag = folder / "global_step1"
    tag.mkdir()
    (folder / "latest").write_text(tag.name)
    (folder / "zero_to_fp32.py").write_text("import torch\n")
    torch.save({"module": {"w": torch.empty(0)}}, tag / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    flat = torch.ones(ranks, 50_000)
    for rank in range(ranks):
        state = {"optimizer_state_dict": {"partition_count": [ranks], "fp32_flat_groups": [flat[rank]]}}
        torch.save(state, tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    return tag


def test_other_files_are_passed_over(tmp_path):
    (tmp_path / "config.json").write_text('{"weights": 1}')
    (tmp_path / "train.log").touch()
    (tmp_path / "report.html").write_text("<html></html>")
    (tmp_path / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "tokens.bin").write_bytes(bytes(range(256)))
    (tmp_path / "vocabulary.pt").write_bytes(pickle.dumps({"a": 1}))
    (tmp_path / "link").symlink_to(tmp_path)
    np.savez(tmp_path / "arrays.npz", np.ones(3))
    assert found(tmp_path) == {}
    with pytest.raises(memleak.UsageError, match="no checkpoint in this folder"):
        memleak.inspect_checkpoint(tmp_path)


def test_each_checkpoint_gets_a_result_in_the_order_of_its_steps(tmp_path):
    (tmp_path / "run").mkdir()
    torch.save(torch.ones(4), tmp_path / "run" / "step9")
    torch.save(sliced(), tmp_path / "run" / "step10.json")
    (tmp_path / "run" / "step11").write_bytes((tmp_path / "run" / "step9").read_bytes()[:300])
    (tmp_path / "run" / "step12.pt").touch()
    results = found(tmp_path)
    assert [(name, result.verdict, result.ok, result.bad_input) for name, result in results.items()] == [
        ("/run/step9", "pass", True, False),
        ("/run/step10.json", "fail", False, False),
        ("/run/step11", "error", False, True),
        ("/run/step12.pt", "error", False, True),
    ]


def test_several_checkpoints_add_up_and_one_bloated_fails_them(tmp_path):
    torch.save(torch.ones(1_000_000), tmp_path / "a.pt")
    torch.save(sliced(), tmp_path / "b.pt")
    result = memleak.inspect_checkpoint(tmp_path)
    assert (result.verdict, result.metrics["tensor_bytes"]) == ("fail", 4_001_024)
    assert result.findings[0].message.startswith(str(tmp_path / "b.pt"))


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_index_and_shards_are_one_checkpoint(tmp_path, save):
    index = write_index(tmp_path, SHARDS, save)
    (result,) = found(tmp_path).values()
    assert result.metrics == memleak.inspect_checkpoint(index).metrics
    on_disk = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert result.metrics == {"file_bytes": on_disk, "tensor_bytes": 48, "wasted_bytes": 0}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda shard: shard.unlink(), "shard model-2.safetensors is missing"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-1]), "model-2.safetensors: it is truncated"),
        (lambda shard: save_file({"c": torch.ones(1)}, shard), "b.w is missing from shard model-2"),
    ],
)
def test_damaged_shard_is_one_error(tmp_path, damage, cause):
    write_index(tmp_path, SHARDS, save_file)
    damage(tmp_path / "model-2.safetensors")
    (result,) = found(tmp_path).values()
    assert result.bad_input
    assert cause in result.reason


def test_index_cannot_point_outside_its_folder(tmp_path):
    (tmp_path / "model").mkdir()
    index = write_index(tmp_path / "model", {"../other.safetensors": {"w": torch.ones(1)}}, save_file)
    with pytest.raises(memleak.UsageError, match="outside its own folder"):
        memleak.inspect_checkpoint(index)


def test_trainer_folder_is_one_checkpoint(tmp_path):
    write_index(tmp_path, SHARDS, save_file)
    torch.save({"state": {0: {"exp_avg": torch.ones(4000)}}}, tmp_path / "optimizer.pt")
    torch.save({"learning_rate": 0.1}, tmp_path / "training_args.bin")
    (result,) = found(tmp_path).values()
    assert [row[:4] for row in result.tables[0].rows] == [
        ["optimizer", "float32", 1, 16000],
        ["model", "float32", 2, 48],
    ]


def test_distributed_checkpoint_counts_every_item_and_lightning_state(tmp_path):
    state = {"model": {"a": torch.ones(100)[:10], "b": torch.ones(6)}, "extra": {"step": 3}}
    save_distributed(state, tmp_path)
    torch.save({"rng": torch.ones(2)}, tmp_path / "meta.pt")
    (result,) = found(tmp_path).values()
    on_disk = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert result.metrics == {"file_bytes": on_disk, "tensor_bytes": 72, "wasted_bytes": 0}
    assert result.tables[0].rows[0] == ["model", "float32", 2, 64, 0]
    _, results, _ = run("inspect", tmp_path / "__0_0.distcp", tmp_path / ".metadata")
    assert [each["metrics"] for each in results] == [result.metrics]


@pytest.mark.parametrize(
    ("name", "kept", "cause"),
    [
        ("__0_0.distcp", None, "shard __0_0.distcp is missing"),
        ("__0_0.distcp", 2000, "__0_0.distcp: it is truncated"),
        (".metadata", None, "the save did not finish"),
        (".metadata", 300, "it is truncated"),
    ],
)
def test_damaged_distributed_checkpoint(tmp_path, name, kept, cause):
    path = save_distributed({"a": torch.ones(10), "b": torch.ones(10)}, tmp_path) / name
    data = path.read_bytes()
    path.unlink()
    if kept:
        path.write_bytes(data[:kept])
    with pytest.raises(memleak.UsageError, match=cause):
        memleak.inspect_checkpoint(tmp_path)


def test_deepspeed_save_is_one_checkpoint_that_names_its_shards(tmp_path):
    write_deepspeed(tmp_path)
    result = found(tmp_path)["/global_step1"]
    assert (result.metrics["tensor_bytes"], result.metrics["wasted_bytes"]) == (400_000, 400_000)
    assert "in bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt" in result.findings[0].retainers[0]
    assert any("module.w" in note and "ZeRO-3" in note for note in result.notes)


@pytest.mark.parametrize("rank", [0, 1])
def test_deepspeed_save_with_a_missing_rank(tmp_path, rank):
    name = f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
    (write_deepspeed(tmp_path) / name).unlink()
    with pytest.raises(memleak.UsageError, match=f"shard {name} is missing"):
        memleak.inspect_checkpoint(tmp_path)


def test_deepspeed_latest_that_names_nothing(tmp_path):
    write_deepspeed(tmp_path)
    (tmp_path / "latest").write_text("global_step2")
    assert "global_step2 that it names is missing" in found(tmp_path)["/latest"].reason


def test_compact_a_folder(tmp_path):
    (tmp_path / "in").mkdir()
    write_deepspeed(tmp_path / "in")
    code, (result,), _ = run("compact", tmp_path / "in", tmp_path / "out")
    assert (code, result["metrics"]["tensor_bytes"], result["metrics"]["wasted_bytes"]) == (0, 400_000, 0)
    assert (tmp_path / "out" / "latest").read_text() == "global_step1"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


@pytest.mark.parametrize(
    ("target", "cause"), [("in/inner", "is within"), ("in", "is within"), (".", "it exists")]
)
def test_compact_a_folder_overwrites_nothing(tmp_path, target, cause):
    (tmp_path / "in").mkdir()
    write_deepspeed(tmp_path / "in")
    before = sorted(tmp_path.rglob("*"))
    code, _, shown = run("compact", tmp_path / "in", tmp_path / target)
    assert (code, cause in shown, sorted(tmp_path.rglob("*"))) == (2, True, before)


def test_compact_refuses_an_index_alone(tmp_path):
    code, _, shown = run("compact", write_index(tmp_path, SHARDS, save_file), tmp_path / "out")
    assert (code, "Give its folder" in shown) == (2, True)
