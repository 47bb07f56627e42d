"""A verdict goes by what survives, and not by the shape of the bytes."""

import itertools
import runpy

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import WORKLOADS, measured, only_finding, write

import memleak

slow = pytest.mark.slow
ON_EACH_DEVICE = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def watch(*arguments, device="cpu"):
    return measured("watch", "--device", device, WORKLOADS / "survival.py", *arguments).result


def notes_of_pass(result):
    assert result["verdict"] == "pass", result["reason"] or result["findings"]
    return "\n".join(result["notes"])


def sources_of(finding):
    return "\n".join(site["source"] for site in finding["sites"])


@ON_EACH_DEVICE
def test_sizes_that_rise_with_the_input_pass(device):
    assert "replace the old ones" in notes_of_pass(watch("sorted_lengths", device=device))


@slow
@pytest.mark.parametrize("function", ["sweep", "sweep_of_layers", "sorted_arrays"])
def test_so_do_a_sweep_and_arrays_on_the_heap(function):
    assert "replace the old ones" in notes_of_pass(watch(function))


@slow
@pytest.mark.parametrize(
    ("function", "rate", "source"), [("sorted_lengths", 4, "cat"), ("sorted_arrays", 4000, "append")]
)
def test_a_longer_copy_in_their_place_fails(function, rate, source):
    finding = only_finding(watch(function, "leak"))
    assert finding["per_step"] == pytest.approx(rate, rel=0.05) and source in sources_of(finding)


@slow
def test_a_sweep_does_not_excuse_what_a_name_keeps_from_each_trial():
    assert watch("sweep_of_layers", "leak")["verdict"] in ("fail", "inconclusive")


@slow
@ON_EACH_DEVICE
def test_uneven_epochs_hide_no_leak(device):
    finding = only_finding(watch("uneven_epochs", device=device))
    assert finding["per_step"] == pytest.approx(200, rel=0.25) and "seen" in finding["retainers"][0]


@slow
def test_a_window_is_full_once_its_old_blocks_die():
    assert notes_of_pass(watch("last_epochs"))
    assert only_finding(watch("last_epochs", "leak"))["period"] == 30


def test_a_short_stage_afterwards_acquits_nothing():
    finding = only_finding(watch("stages"))
    assert finding["per_step"] == 256 and "outputs (list" in finding["retainers"][0]


@ON_EACH_DEVICE
def test_graphs_that_never_get_a_backward_pass_fail_though_they_are_freed(device):
    finding = only_finding(watch("validation", "leak", device=device))
    assert finding["resource"] == "graph" and "validate(): total" in finding["retainers"][0]
    assert "no_grad" in finding["hint"] and "total + model" in sources_of(finding)


@pytest.mark.parametrize("function", ["rollouts", pytest.param("validation", marks=slow)])
def test_those_that_get_one_or_are_never_made_pass(function):
    assert "graphs" not in notes_of_pass(watch(function))


def test_what_an_evaluation_gathers_is_noted_when_it_sets_the_peak():
    notes = notes_of_pass(watch("gathering"))
    assert "gathers 128 KiB per call" in notes and "evaluate(): predictions (list" in notes


@ON_EACH_DEVICE
def test_idle_weights_are_noted_and_data_in_use_is_not(device):
    notes = notes_of_pass(watch("resumed", device=device))
    assert "16 MiB of the 32" in notes and "loaded (dict" in notes and "data" not in notes


def test_a_buffer_that_fills_is_noted_with_its_final_size():
    notes = notes_of_pass(result := watch("replay"))
    assert "frames" in notes and "will take 1 GiB" in notes
    assert result["coverage"]["smallest_rates"]["resident"] >= 2**17


@slow
@pytest.mark.parametrize(("arguments", "holder"), [(["replay", "leak"], "frames"), (["mappings"], "opened")])
def test_resident_memory_without_a_bound_that_fits_fails(arguments, holder):
    finding = only_finding(watch(*arguments))
    assert (finding["resource"], finding["per_step"]) == ("resident", pytest.approx(2**17, rel=0.1))
    assert holder in finding["retainers"][0] and ".write(" in sources_of(finding)


@slow
def test_heap_growth_once_an_epoch_has_its_line():
    finding = only_finding(watch("previews"))
    assert "rendered[epoch]" in sources_of(finding) and "rendered (dict" in finding["retainers"][0]


PROGRAM = """
import torch
def {outer}():
    {first}, {second} = [], []
    def {inner}():
        {first}.append({one})
        {second}.append({other})
    return {inner}
"""
KEPT = {
    "tensor": "torch.zeros(100)",
    "bytes": "bytes(50_000)",
    "log": "{'loss': torch.rand(()).item(), 'rate': 0.5}",
    "nothing": "0",
}
FILES = ["train", "threading", "session", "memleak_job", "test_model", "conftest", "site_packages"]
NAMES = ["run", "main", "step", "forward", "wait", "_bootstrap", "history", "cache", "self", "log", "save"]
seeded = settings(
    max_examples=4, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
numbers = itertools.count()


def verdict(folder, file, names, one, other, **options):
    outer, inner, first, second = names
    text = PROGRAM.format(
        outer=outer, inner=inner, first=first, second=second, one=KEPT[one], other=KEPT[other]
    )
    path = write(folder / str(next(numbers)) / f"{file}.py", text)
    result = memleak.check(runpy.run_path(str(path))[outer](), device="cpu", steps=128, **options)
    return result.verdict, [finding.resource for finding in result.findings]


@pytest.mark.parametrize(
    ("kept", "expected"),
    [("tensor", ("fail", ["tensor"])), ("bytes", ("fail", ["python"])), ("log", ("pass", []))],
)
@seeded
@given(st.sampled_from(FILES), st.permutations(NAMES))
def test_no_name_changes_a_verdict(tmp_path, kept, expected, file, names):
    assert verdict(tmp_path, file, names[:4], kept, "nothing") == expected


@pytest.mark.parametrize(("accepted", "other"), list(itertools.product(["tensor", "bytes"], repeat=2)))
def test_accepting_one_line_hides_no_other(tmp_path, accepted, other):
    assert verdict(tmp_path, "train", NAMES[:4], accepted, other, ignore=["train.py:5"])[0] == "fail"
    assert verdict(tmp_path, "train", NAMES[:4], accepted, "nothing", ignore=["train.py:5"])[0] == "pass"


OUTRUN = """
import os, torch
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
model = torch.nn.Linear(4, 4).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(400):
    model(torch.ones(4, device="cuda")).sum().backward()
    optimizer.step()
    if not step:  # from now on, autograd's thread is done before this one begins to wait for it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        os.nice(10)
"""


@pytest.mark.cuda
def test_backward_passes_that_outrun_their_caller_are_no_leak(tmp_path):
    assert notes_of_pass(measured("watch", write(tmp_path / "train.py", OUTRUN)).result)
