"""The emulator against figures that other people recorded on real cards. docs/emulator.md has the sources."""

import json
import sys

import pytest
from support import WORKLOADS, memleak, needs_emulator, needs_heuristics

pytestmark = needs_emulator
MIB = 2**20
RECORDED = {
    "cross_entropy": (
        "a100-80gb",
        {"reserved": 1_050_673_152, "allocated": 524_296_704, "peak_requested": 1_048_584_196},
    ),
    "attention_by_hand": (
        "a100-80gb",
        {"reserved": 3_781_165_056, "allocated": 31_719_936, "peak_requested": 3_249_143_816},
    ),
    "wide_linear": (
        "h100",
        {"reserved": 4_439_670_784, "allocated": 3_234_779_136, "peak_requested": 4_434_803_008},
    ),
    "expandable_segments": (
        "t4",
        {f"after_{count}": mib * MIB for count, mib in enumerate([20, 40, 60, 80, 80], start=1)},
    ),
    "qwen3_8b": ("rtx5090", {"loaded": 16_383_586_816, "peak_allocated": 16_396_630_528}),
}


@pytest.mark.parametrize("case", RECORDED)
def test_a_recording_is_reproduced(case):
    card, recorded = RECORDED[case]
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"} if "expandable" in case else {}
    environment["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"  # as in the recordings; torch 2.16 no longer keeps one
    done = memleak("emulate", "--gpu", card, sys.executable, WORKLOADS / "recorded.py", case, env=environment)
    assert done.code == 0, done.err
    assert json.loads(done.out) == {
        name: pytest.approx(size, rel=0.01 if name == "reserved" else 0.002)
        for name, size in recorded.items()
    }


@pytest.mark.parametrize(
    ("card", "recorded"),
    [("rtx3090", [8_462_848, 8_536_576, 8_978_944]), ("rtx5090", [8_462_848, 16_925_184, 17_367_552])],
)
@pytest.mark.slow
@needs_heuristics
def test_a_convolutions_workspace_is_within_the_margin_that_is_reported(card, recorded):
    """Another release of cuDNN may choose another engine, so only the bf16 one has to be the same."""
    program = (WORKLOADS / "recorded.py", "convolution_workspaces")
    done = memleak("emulate", "--gpu", card, sys.executable, *program)
    assert done.code == 0, done.err
    found = json.loads(done.out)
    assert found["workspaces"][0] == recorded[0]
    assert found["workspaces"] == pytest.approx(recorded, abs=found["margin"]) and found["margin"] < 20 * MIB
