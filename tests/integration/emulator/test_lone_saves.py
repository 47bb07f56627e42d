"""Saving under `--world-size`, held against the same job with all its ranks."""

import json
import sys

import pytest
from support import memleak, needs_emulator, write

pytestmark = [needs_emulator, pytest.mark.slow]

SAVES = """
    import json, torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, StateDictType, fully_shard
    from torch.distributed.checkpoint.state_dict import get_state_dict

    torch.cuda.set_device(dist.get_node_local_rank())
    dist.init_process_group("nccl")
    seen = {}

    def trained(shard):
        model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, device="cuda") for _ in range(6)))
        model[2].requires_grad_(shard is not with_original_parameters)
        optimizer = torch.optim.AdamW((model := shard(model)).parameters())
        model(torch.ones(2, 256, device="cuda")).sum().backward()
        optimizer.step()
        return model, optimizer

    def with_original_parameters(model):
        for index in (0, 4):
            model[index] = FSDP(model[index], use_orig_params=True)
        return FSDP(model, use_orig_params=True)

    def look(name, call):
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), call()
        seen[name] = {"peak": torch.cuda.max_memory_allocated() - before}
        return result

    def layout(state):
        return {name: {kind: list(one.size()) for kind, one in its.items()} for name, its in state.items()}

    for shard in (with_original_parameters, FSDP):
        model, optimizer = trained(shard)
        for kind in (StateDictType.FULL_STATE_DICT, StateDictType.SHARDED_STATE_DICT):
            with FSDP.state_dict_type(model, kind):
                name = f"{shard.__name__} {kind.name}"
                state = look(name, lambda: FSDP.optim_state_dict(model, optimizer))
                seen[name]["layout"] = layout(state.get("state", {}))
    look("save of FSDP1", lambda: dcp.save(state, checkpoint_id="first"))
    state = dict(zip(("model", "optimizer"), get_state_dict(*trained(fully_shard))))
    look("save of FSDP2", lambda: dcp.save(state, checkpoint_id="second"))
    gloo = dist.new_group(backend="gloo")
    look("async", lambda: dcp.async_save(state, checkpoint_id="third", process_group=gloo).result())
    shard = state["model"]["0.weight"].to_local()
    saved = shard.tolist()
    shard.zero_()
    dcp.load(state, checkpoint_id="third", process_group=gloo)
    seen["load"] = shard.tolist() == saved and any(saved[0])
    print(json.dumps([dist.get_rank(), seen]) + "\\n", end="", flush=True)
    dist.destroy_process_group()
"""
RANKS = 3


def seen_by_rank(folder, script, *options, launcher=()):
    write(folder / "job.py", script)
    command = [sys.executable, *launcher, "job.py"]
    done = memleak("emulate", "--gpu", "h100", *options, *command, cwd=folder, timeout=300)
    assert done.code == 0, done.err
    return dict(json.loads(line) for line in done.out.splitlines() if line.startswith("["))


def assert_is_set_aside(folder, pattern):
    found = [path.relative_to(folder).parts[0] for path in folder.rglob(pattern)]
    assert found and all(top.startswith(".memleak-") for top in found), found


@pytest.fixture(scope="module")
def with_peers(tmp_path_factory):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=gpu",
    ]
    return seen_by_rank(tmp_path_factory.mktemp("ranks"), SAVES, "--gpus", RANKS, launcher=torchrun)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_saves_alone_as_it_does_with_its_peers(tmp_path, with_peers, rank):
    alone = seen_by_rank(tmp_path, SAVES, "--world-size", RANKS, "--rank", rank)[rank]
    real = dict(with_peers[rank])
    for name in ("save of FSDP1", "save of FSDP2"):  # the peers' pickles are taken to be like this rank's
        assert alone.pop(name)["peak"] == pytest.approx(real.pop(name)["peak"], rel=0.15)
    assert alone == real and alone["load"]
    assert_is_set_aside(tmp_path, "*.distcp")


def test_a_save_alone_makes_the_run_inexact_and_large_objects_are_gathered(tmp_path):
    script = """
        import json, torch
        import torch.distributed as dist
        import torch.distributed.checkpoint as dcp
        from memleak.emulator.notes import read_omissions, values_of

        dist.init_process_group("cpu:gloo,cuda:nccl")
        state, values = {"weight": torch.ones(4, device="cuda")}, [values_of(read_omissions())]
        dcp.async_save(state, checkpoint_id="out").result()
        values.append(values_of(read_omissions()))
        dist.all_gather_object(objects := [None] * 64, "x" * 2**21, dist.new_group(backend="nccl"))
        print(json.dumps([0, [values, objects == ["x" * 2**21] * 64]]))
    """
    assert seen_by_rank(tmp_path, script, "--world-size", 64)[0] == [["exact", "unknown-read"], True]
    assert_is_set_aside(tmp_path, "*.distcp")


def test_what_one_rank_cannot_know_or_do_is_said(tmp_path):
    script = """
        import json, torch
        import torch.distributed as dist
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint import state_dict_saver
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
        from memleak.emulator.notes import describe, read_omissions

        dist.init_process_group("nccl")
        model = torch.nn.Linear(64, 64, device="cuda")
        model.weight.requires_grad_(False)
        optimizer = torch.optim.AdamW((model := FSDP(model, use_orig_params=True)).parameters())
        model(torch.ones(64, device="cuda")).sum().backward()
        optimizer.step()
        FSDP.optim_state_dict(model, optimizer)
        refusal = None
        if kinds := getattr(state_dict_saver, "AsyncCheckpointerType", None):
            gloo = dist.new_group(backend="gloo")
            options = {"process_group": gloo, "async_checkpointer_type": kinds.PROCESS}
            try:
                dcp.async_save({"step": 1}, checkpoint_id="out", **options).result()
            except RuntimeError as error:
                refusal = str(error)
        print(json.dumps([0, [describe(read_omissions()), bool(kinds), refusal]]))
    """
    notes, has_processes, refusal = seen_by_rank(tmp_path, script, "--world-size", 4)[0]
    assert any("holds no trained parameter are only approximate" in note for note in notes)
    assert not has_processes or "async_save in a process of its own cannot work" in refusal


@pytest.mark.parametrize(
    ("version", "kind", "rank", "saved"),
    [
        (1, "FULL_STATE_DICT", 0, "optimizer.bin"),
        (1, "SHARDED_STATE_DICT", 5, "optimizer_0/*.distcp"),
        (2, "SHARDED_STATE_DICT", 0, "optimizer_0/*.distcp"),
    ],
)
def test_trainer_saves_its_checkpoint(tmp_path, version, kind, rank, saved):
    pytest.importorskip("accelerate")
    script = f"""
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

        arguments = TrainingArguments(
            "out", per_device_train_batch_size=1, max_steps=2, save_steps=1, report_to="none",
            fsdp=True, fsdp_config={{"version": {version}, "state_dict_type": {kind!r}}},
        )
        config = LlamaConfig(
            vocab_size=128, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
        )
        rows = [{{"input_ids": torch.arange(16), "labels": torch.arange(16)}}] * 16
        Trainer(LlamaForCausalLM(config), arguments, train_dataset=rows).train()
    """
    seen_by_rank(tmp_path, script, "--world-size", 8, "--rank", rank)
    assert_is_set_aside(tmp_path, f"checkpoint-2/{saved}")
