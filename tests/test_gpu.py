"""What only a real GPU can show. `make test-gpu` runs these, with the corpus and the exact-bytes test."""

import pickle

import pytest
import torch
from support import WORKLOADS, measured, memleak, only_finding

pytestmark = pytest.mark.cuda
FIVE = [
    "lora-transposed-linear",
    "zero1-checkpoint",
    "clone-before-move",
    "int8-backward",
    "optimizer-reload",
]


@pytest.mark.parametrize("name", FIVE)
def test_a_built_in_is_caught_and_its_fix_is_clean(name):
    done = measured("run", name, "--device", "cuda")
    assert done.code == 0, done.err
    assert {result["probe"] for result in done.results} == {"cuda"}


def test_doctor_proves_the_gpu():
    done = memleak("doctor", "--json", "-")
    assert done.code == 0, done.err
    assert (
        next(result for result in done.results if result["name"] == "tensors on cuda:0")["verdict"] == "pass"
    )


def test_a_snapshot_opens_in_torchs_viewer(tmp_path):
    path = tmp_path / "snapshot.pickle"
    measured("run", "kinds.py:exact", "--device", "cuda", "--steps", 40, "--snapshot", path, cwd=WORKLOADS)
    assert "<html" in torch.cuda._memory_viz.trace_plot(pickle.loads(path.read_bytes()))
    assert "kinds.py" in memleak("inspect", path, "--json", "-").result["tables"][0]["rows"][0][0]


def test_caching_switched_off_is_no_pass():
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = measured("run", "kinds.py:logs_three_numbers", "--device", "cuda", cwd=WORKLOADS, env=environment)
    assert done.result["verdict"] == "inconclusive"


def test_the_async_allocator_shows_a_leak():
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    done = measured("run", "kinds.py:exact", "--device", "cuda", cwd=WORKLOADS, env=environment)
    assert 12004 <= only_finding(done.result)["per_step"] <= 12288
