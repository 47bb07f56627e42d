"""The built-in scenarios, run as a user runs them, against the formulas of docs/upstream.md."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import HAS_SIM, needs_sim

OTHER_SIZES = Path(__file__).parents[1] / "workloads" / "other_sizes.py"
FIVE = [
    "lora-transposed-linear",
    "zero1-checkpoint",
    "clone-before-move",
    "int8-backward",
    "optimizer-reload",
]
ON_A_DEVICE = ["clone-before-move", "optimizer-reload"]
FLOAT32 = 4
MIB = 2**20
needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.10", reason="FSDP2 needs a GPU in this torch")


def run(*targets):
    """Return the exit code and the results. GPUs are hidden, because they round every block."""
    finished = subprocess.run(
        [sys.executable, "-m", "memleak", "run", *map(str, targets), "--json", "-"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.stdout, finished.stderr
    return finished.returncode, json.loads(finished.stdout)["results"]


def run_as_expected(*targets):
    code, results = run(*targets)
    assert code == 0, [(r["name"], r["findings"], r["reason"]) for r in results if not r["ok"]]
    return results


@pytest.fixture(scope="module")
def results():
    """Built-ins by their full name, and the workloads of other_sizes.py by their function's."""
    return {result["name"].split(".py:")[-1]: result for result in run_as_expected(*FIVE, OTHER_SIZES)}


@pytest.fixture(scope="module")
def rank_results():
    results = run_as_expected("ddp", "fsdp2", "zero-redundancy-optimizer")
    return {(result["name"], result["rank"]): result for result in results}


def tensor_growth(result):
    return [f["per_step"] for f in result["findings"] if (f["kind"], f["resource"]) == ("growth", "tensor")]


def assert_checkpoint(result, tensor_bytes, wasted_bytes):
    metrics = result["metrics"]
    assert (metrics["tensor_bytes"], metrics["wasted_bytes"]) == (tensor_bytes, wasted_bytes)
    assert metrics["file_bytes"] > tensor_bytes + wasted_bytes


def unless_skipped(name, verdict):
    return "skipped" if name.partition(":")[0] in ON_A_DEVICE and not HAS_SIM else verdict


def test_every_variant_gets_its_verdict(results):
    verdicts = {name: result["verdict"] for name, result in results.items() if ":" in name}
    expected = {
        **{f"{name}:faulty": "fail" for name in FIVE},
        **{f"{name}:fixed": "pass" for name in FIVE},
        "lora-transposed-linear:untransposed": "pass",
        "zero1-checkpoint:single_file": "pass",
        "clone-before-move:unindexed_target": "fail",
        "int8-backward:keeps_copies": "fail",
        "optimizer-reload:paged": "fail",
    }
    assert verdicts == {name: unless_skipped(name, verdict) for name, verdict in expected.items()}


@pytest.mark.parametrize("name", FIVE)
def test_faulty_alone_exits_1(name):
    code, [result] = run(f"{name}:faulty")
    assert (code, result["verdict"]) == (
        (1, "fail") if HAS_SIM or name not in ON_A_DEVICE else (3, "skipped")
    )


def test_fixed_alone_exits_0():
    code, results = run(*(f"{name}:fixed" for name in FIVE))
    assert (code, [result["verdict"] for result in results]) == (
        0,
        [unless_skipped(name, "pass") for name in FIVE],
    )


@pytest.mark.parametrize(
    ("name", "width", "depth"), [("lora-transposed-linear:faulty", 512, 4), ("lora_faulty", 100, 3)]
)
def test_lora_leaks_every_transposed_weight(results, name, width, depth):
    assert tensor_growth(results[name]) == [depth * width * width * FLOAT32]


@pytest.mark.parametrize(("prefix", "width", "shards"), [("zero1-checkpoint:", 512, 4), ("zero1_", 100, 3)])
def test_every_zero1_shard_holds_the_whole_model(results, prefix, width, shards):
    model_bytes = 8 * (width * width + width) * FLOAT32
    assert_checkpoint(results[f"{prefix}faulty"], model_bytes, wasted_bytes=(shards - 1) * model_bytes)
    assert_checkpoint(results[f"{prefix}fixed"], model_bytes, wasted_bytes=0)


@needs_sim
@pytest.mark.parametrize(("prefix", "state_bytes"), [("clone-before-move:", 16 * MIB), ("clone_", 320_000)])
def test_cloning_first_costs_the_largest_tensor(results, prefix, state_bytes):
    for variant, extra in [("faulty", state_bytes // 2), ("fixed", 0)]:
        result = results[prefix + variant]
        assert result["device"].startswith("sim")
        assert result["metrics"]["step_peak_bytes"] == extra
        assert result["metrics"]["resident_bytes"] == state_bytes
        assert_checkpoint(result, state_bytes, wasted_bytes=0)
    assert_checkpoint(results[f"{prefix}unindexed_target"], state_bytes // 8, state_bytes * 7 // 8)


@pytest.mark.parametrize(("prefix", "width"), [("int8-backward:", 1024), ("int8_", 640)])
@pytest.mark.parametrize(
    ("variant", "persistent", "transient", "scales", "percent"),
    [("keeps_copies", 5, 0, 2, 1.12), ("faulty", 2, 7, 2, 1.91), ("fixed", 1, 2, 1, 0.78)],
)
def test_int8_bytes_per_weight(results, prefix, width, variant, persistent, transient, scales, percent):
    metrics = results[prefix + variant]["metrics"]
    layer_bytes = persistent * width**2 + scales * width * FLOAT32
    assert metrics["layer_bytes"] == layer_bytes
    # Besides the layer, there are two gradients and an input in half precision, and one exact gradient.
    assert metrics["resident_bytes"] == layer_bytes + 8 * width * (3 * 2 + FLOAT32)
    # The rest grows with the width, not its square: a float32 tile of 32 columns, and the activations.
    assert 0 <= metrics["step_peak_bytes"] - transient * width**2 <= (32 + 4 * 8) * width * FLOAT32
    assert 100 * metrics["gradient_error"] == pytest.approx(percent, rel=0.1)


@needs_sim
@pytest.mark.parametrize(("prefix", "size"), [("optimizer-reload:", 2**20), ("reload_", 10_001)])
def test_reloaded_state_on_the_device(results, prefix, size):
    state_bytes = 4 * (2 * size + 8 * math.ceil(size / 256) + 2048)
    for variant, expected in [("faulty", state_bytes), ("fixed", 0), ("paged", state_bytes)]:
        assert results[prefix + variant]["metrics"]["resident_bytes"] == 4 * size * FLOAT32 + expected


@needs_sim
@pytest.mark.parametrize(("name", "size"), [("paged_large", 2**20), ("paged_small", 10_001)])
def test_paged_state_starts_with_only_scales_and_codebooks_on_the_device(results, name, size):
    state_bytes = 4 * 8 * math.ceil(size / 256) + 2048
    assert results[name]["metrics"]["resident_bytes"] == 4 * size * FLOAT32 + state_bytes


@needs_sim
def test_training_resumes_exactly_with_the_state_on_the_host(results):
    metrics = results["resumes_with_state_on_the_host"]["metrics"]
    assert (metrics["difference"], metrics["tensors_moved"]) == (0, 0)


@pytest.mark.parametrize(
    "name", ["ddp", pytest.param("fsdp2", marks=needs_fsdp2), "zero-redundancy-optimizer"]
)
@pytest.mark.slow
def test_fixed_passes_on_both_ranks(rank_results, name):
    assert [rank_results[f"{name}:fixed", rank]["verdict"] for rank in (0, 1)] == ["pass", "pass"]


@pytest.mark.slow
def test_ddp_leak_is_pinned_to_rank_1(rank_results):
    assert rank_results["ddp:faulty", 0]["findings"] == []
    assert tensor_growth(rank_results["ddp:faulty", 1]) == [8 * 256 * FLOAT32]


@needs_fsdp2
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.slow
def test_fsdp2_leaks_the_gathered_weight(rank_results, rank):
    assert tensor_growth(rank_results["fsdp2:faulty", rank]) == [256 * 256 * FLOAT32]


@pytest.mark.slow
def test_a_bucket_view_saves_the_rest_of_its_bucket(rank_results):
    layer_bytes = (256 * 256 + 256) * FLOAT32  # each rank's bucket holds two of the four layers
    assert_checkpoint(rank_results["zero-redundancy-optimizer:faulty", 0], layer_bytes, layer_bytes)
    assert_checkpoint(rank_results["zero-redundancy-optimizer:fixed", 0], layer_bytes, 0)
