"""`memleak doctor --compare`."""

import pytest
import torch
from support import memleak, needs_emulator

from memleak.emulator.comparison import WORKLOADS, compare_with_card, judge_difference
from memleak.emulator.launch import current_emulation
from memleak.model.results import UNDECIDED, Result

REAL = {"peak": 1_000_000, "allocated": 1_000_000, "reserved": 1_000_000, "margin": 0}


@pytest.mark.parametrize(
    ("emulated", "broken"),
    [
        ({"peak": 1_002_000, "reserved": 990_000}, []),
        ({"peak": 997_999}, ["peak_error"]),
        ({"reserved": 1_010_001}, ["reserved_error"]),
        ({"peak": 1_500_000, "allocated": 1_500_000, "margin": 500_000}, ["allocated_error"]),
    ],
)
def test_each_figure_is_held_to_its_tolerance(emulated, broken):
    result = judge_difference(Result("mlp", UNDECIDED), REAL, REAL | emulated)
    assert [finding.metric for finding in result.findings] == broken
    assert result.verdict == ("fail" if broken else "pass")


@needs_emulator
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_there_is_nothing_to_compare():
    done = memleak("doctor", "--compare")
    assert done.code == 2 and "torch finds none" in done.err


def test_another_card_cannot_be_chosen():
    done = memleak("doctor", "--compare", "--gpu", "t4")
    assert done.code == 2 and "leave out --gpu" in done.err


@pytest.mark.emulator
@pytest.mark.slow
def test_an_emulated_card_equals_its_emulation_and_that_is_no_pass():
    for result in compare_with_card(("convolutions", "graph")):
        assert result.verdict == "inconclusive" and "proves nothing" in result.reason
        assert [result.metrics[f"{name}_error"] for name in ("peak", "allocated", "reserved")] == [0, 0, 0]


@pytest.mark.cuda
@pytest.mark.skipif(current_emulation() is not None, reason="needs a physical GPU")
def test_the_emulator_agrees_with_this_machines_card():
    results = list(compare_with_card())
    assert len(results) == len(WORKLOADS)
    assert {result.name: result.notes for result in results if result.verdict != "pass"} == {}
