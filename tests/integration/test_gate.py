"""`memleak gate` and the baseline file."""

import dataclasses
import json
import shutil

import pytest
from support import WORKLOADS, measured, memleak, only_finding, write

from memleak.gate.baselines import Baseline, entry_of, load_baseline
from memleak.gate.comparison import Comparison
from memleak.model.results import Finding, Result
from memleak.settings import Settings

WORK = """
    import os, memleak, torch

    @memleak.scenario
    def train(tmp_path):
        weights = torch.zeros(1000)
        torch.save(weights, tmp_path / "weights.pt")
        def step():
            torch.zeros(int(os.environ.get("SIZE", 100_000)), dtype=weights.dtype)
            memleak.record("error", float(os.environ.get("ERROR", 0.01)))
        return step

    def other():
        return lambda: None

    def leaks():
        kept = []
        return lambda: kept.append(torch.zeros(10))
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    write(folder / "jobs" / "work.py", WORK)
    write(folder / "pyproject.toml", '[tool.memleak]\ntargets = ["jobs/work.py"]\nbaseline = "base.json"\n')
    assert measured("gate", "--update", "--threads", 2, "--steps", 40, cwd=folder).code == 0
    return folder


@pytest.fixture
def project(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "project")


def test_the_baseline_is_sorted_and_records_its_conditions(recorded):
    text = (recorded / "base.json").read_text()
    document = json.loads(text)
    assert text == json.dumps(document, indent=2, sort_keys=True) + "\n"
    entry = document["workloads"]["jobs/work.py:train"]["cpu"]
    assert (document["schema"], entry["steps"], entry["threads"], entry["ranks"], entry["probe"]) == (
        4,
        40,
        2,
        None,
        "counting-allocator",
    )
    assert entry["cpu_capability"]
    assert entry["metrics"].items() >= {"peak_bytes": 404_000, "tensor_bytes": 4000, "error": 0.01}.items()


def test_the_gate_repeats_the_recorded_conditions_from_any_folder(project):
    done = measured("gate", cwd=project / "jobs", env={"SIZE": "104000"})
    assert (done.code, done.result["steps"], done.result["threads"], done.result["notes"]) == (0, 40, 2, [])


def test_a_regression_names_the_lines_that_rose(project):
    done = measured("gate", cwd=project, env={"SIZE": "200000", "ERROR": "0.02"})
    findings = {finding["metric"]: finding for finding in done.result["findings"]}
    assert (done.code, set(findings)) == (1, {"peak_bytes", "error"})
    peak = findings["peak_bytes"]
    assert peak["moved_with"] == ["step_peak_bytes", "setup_peak_bytes"]
    assert done.err.splitlines()[-1].endswith("accept it with: memleak gate --update --device cpu")
    assert (peak["kind"], peak["value"], peak["limit"]) == ("regression", 804_000, pytest.approx(424_200))
    assert [(site["line"], site["bytes"]) for site in peak["sites"]] == [(8, 400_000)]


def test_a_baseline_without_a_breakdown_gives_the_lines_at_the_peak(project):
    document = json.loads((project / "base.json").read_text()) | {"schema": 1}
    entry = document["workloads"]["jobs/work.py:train"]["cpu"]
    del entry["breakdown"], entry["levels"]
    (project / "base.json").write_text(json.dumps(document))
    result = measured("gate", cwd=project, env={"SIZE": "200000"}).result
    (peak,) = [finding for finding in result["findings"] if finding["metric"] == "peak_bytes"]
    assert [(site["line"], site["bytes"]) for site in peak["sites"]] == [(8, 800_000), (5, 4000)]
    assert not peak["sites_show_change"] and result["breakdown"]["bytes"] == 804_000


def test_tolerances_are_adjustable_and_an_improvement_says_how_to_lock_it_in(project):
    done = measured("gate", "--tolerance", "error=150%", cwd=project, env={"SIZE": "50000", "ERROR": "0.02"})
    assert done.code == 0
    assert "peak_bytes fell" in done.result["notes"][0] and "memleak gate --update" in done.result["notes"][0]


def test_an_update_keeps_other_entries_and_never_records_a_leak(project):
    done = measured("gate", "--update", "./jobs/work.py:other", "jobs/work.py:leaks", cwd=project)
    assert done.code == 1
    assert list(load_baseline(project / "base.json", None).workloads) == [
        "jobs/work.py:other",
        "jobs/work.py:train",
    ]


def test_a_missing_entry_is_no_pass(project):
    done = measured("gate", "jobs/work.py:other", cwd=project)
    assert (done.code, done.result["verdict"]) == (3, "inconclusive")
    assert "no entry for jobs/work.py:other" in done.result["reason"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "no baseline"),
        (('"schema": 4', '"schema": 99'), "newer memleak"),
        (('"steps": 40', '"stpes": 40'), "unknown key 'stpes'"),
        (('"steps": 40', '"steps": "40"'), "cpu.steps must be a whole number"),
        (('"error": 0.01', '"error": NaN'), "not a finite number"),
        (('"steps": 40', '"steps": 40, "steps": 50'), "appears twice"),
        (("{\n", "{\n<<<<<<< HEAD\n"), "merge conflict"),
    ],
)
def test_a_bad_baseline_exits_2_and_is_never_overwritten(project, change, message):
    path = project / "base.json"
    if change:
        path.write_text(text := path.read_text().replace(*change, 1))
        assert memleak("gate", "--update", cwd=project).code == 2 and path.read_text() == text
    else:
        path.unlink()
    done = memleak("gate", cwd=project)
    assert (done.code, done.err.count("\n")) == (2, 1) and message in done.err


def test_crlf_and_a_byte_order_mark_read_the_same(project):
    path = project / "base.json"
    original = load_baseline(path, None)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_baseline(path, None) == original


BEFORE = Result(
    "w", "pass", ok=True, device="cpu", probe="counting-allocator", metrics={"peak_bytes": 10_000}
)


def compare(tolerance=None, torch_version="2.13.0", **changes):
    baseline = Baseline({"w": {"cpu": entry_of(BEFORE, None, "2.13.0")}})
    comparison = Comparison(
        baseline, Settings().updated(tolerance=tolerance).tolerance, torch_version, "update"
    )
    return comparison.apply(dataclasses.replace(BEFORE, **changes), "w")


@pytest.mark.parametrize(
    ("peak", "tolerance", "verdict"),
    [
        (14_096, None, "pass"),
        (14_097, None, "fail"),
        (10_001, {"peak_bytes": 0}, "fail"),
        (19_000, {"default": "90%,1KB"}, "pass"),
    ],
)
def test_a_regression_is_over_both_parts_of_the_tolerance(peak, tolerance, verdict):
    assert compare(tolerance, metrics={"peak_bytes": peak}).verdict == verdict


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"device": "cuda:0"}, "on cpu, but not on cuda"),
        ({"probe": "python"}, "python probe"),
        ({"metrics": {}}, "did not measure"),
    ],
)
def test_what_cannot_be_compared_is_inconclusive(changes, reason):
    result = compare(**changes)
    assert (result.verdict, result.ok) == ("inconclusive", False) and reason in result.reason


def test_a_workload_of_the_baseline_that_is_skipped_is_inconclusive():
    assert compare(verdict="skipped", ok=False, reason="It needs peft.").verdict == "inconclusive"


def test_a_rise_fails_even_where_growth_is_in_doubt():
    assert compare(verdict="inconclusive", ok=False, metrics={"peak_bytes": 99_000}).verdict == "fail"


def test_a_leak_is_not_told_again_as_a_regression():
    leak = Finding("growth", "It grows.", "tensor")
    result = compare(verdict="fail", ok=False, findings=[leak], metrics={"peak_bytes": 99_000})
    assert (result.findings, result.update_command) == ([leak], None) and "the leak" in result.notes[0]


def test_an_entry_that_lacks_the_build_is_of_the_same_torch():
    assert compare(torch_version="2.13.0+cpu").notes == []


def test_the_metrics_that_an_older_baseline_lacks_are_named_once():
    comparison = Comparison(Baseline({"w": {"cpu": entry_of(BEFORE, None, "")}}), {}, "", "update")
    now = dataclasses.replace(BEFORE, metrics=BEFORE.metrics | {"gradient_bytes": 1, "activation_bytes": 1})
    first, second = comparison.apply(now, "w"), comparison.apply(now, "w")
    assert (first.ok, len(first.notes), second.notes) == (True, 1, [])
    assert "gradient_bytes, activation_bytes. Add them with: update" in first.notes[0]


def test_a_workload_that_loses_its_mark_is_inconclusive_until_it_is_pruned(project):
    path = project / "base.json"
    document = json.loads(path.read_text())
    for key in ("jobs/work.py:other", "elsewhere.py:train", "test_model.py::test_step"):
        document["workloads"][key] = document["workloads"]["jobs/work.py:train"]
    document["workloads"]["on_a_card.py:train"] = {"cuda": document["workloads"]["jobs/work.py:train"]["cpu"]}
    path.write_text(json.dumps(document))
    done = measured("gate", "jobs", cwd=project)
    assert (done.code, [one["name"] for one in done.results[1:]]) == (3, ["jobs/work.py:other"])
    assert "memleak gate --update --prune" in done.results[1]["reason"]
    assert measured("gate", "--update", "--prune", "--steps", 32, cwd=project).code == 0
    assert list(load_baseline(path, None).workloads) == [
        "jobs/work.py:train",
        "on_a_card.py:train",
        "test_model.py::test_step",
    ]


SCRIPT = """
    import argparse, os, torch
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int)
    rows = parser.parse_args().batch_size * int(os.environ.get("FACTOR", 1))
    assert not os.path.exists("last.pt")
    model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU())
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(40):
        model(torch.rand(rows, 256)).sum().backward()
        optimizer.step()
    torch.save(model, "last.pt")
"""


def test_a_script_is_a_target_by_its_name_and_starts_afresh_each_time(tmp_path):
    write(tmp_path / "src" / "train.py", SCRIPT)
    write(tmp_path / "pyproject.toml", '[tool.memleak.scripts]\nfinetune = "src/train.py --batch-size 2"\n')
    assert measured("gate", "--update", cwd=tmp_path).code == 0
    done = measured("gate", "finetune", cwd=tmp_path / "src", env={"FACTOR": "2"})
    assert (done.result["name"], done.result["steps"]) == ("finetune", 35)
    assert only_finding(done.result)["message"] == "Activations rose from 16 to 32 KiB."


@pytest.mark.slow
def test_a_script_on_the_command_line(tmp_path):
    write(tmp_path / "train.py", SCRIPT)
    flags = ["--script", "small=-m train --batch-size 2"]
    assert measured("gate", "--update", "--steps", 32, *flags, cwd=tmp_path).code == 0
    assert measured("gate", *flags, cwd=tmp_path).result.items() >= {"verdict": "pass", "steps": 32}.items()
    done = memleak("gate", "--script", "small=trian.py", cwd=tmp_path)
    assert done.code == 2 and "train.py" in done.err


CAUSES = {
    "no_checkpointing": ("Activations of blocks.* rose", "baseline used activation checkpointing"),
    "teacher_with_gradients": ("Gradients of Teacher rose", "no_grad"),
    "validation_with_a_graph": ("Activations of blocks.* rose", "self.down("),
    "float32": ("Parameters rose", "float32"),
    "second_copy": ("Parameters rose", "deepcopy"),
    "kept_batch": ("Tensors that outlive a step rose", "new_ones"),
    "amsgrad": ("Optimizer state rose", "optimizer.step"),
    "unfrozen": ("Gradients of blocks.* rose", "requires_grad"),
    "padded_to_the_longest": ("Activations", "self.down("),
    "gradients_that_stay": ("Memory between steps rose", "more in gradients"),
}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_ordinary_regressions_fail_at_a_batch_of_two_with_one_finding_each(tmp_path, device):
    arguments = ["--device", device, "--steps", 32, WORKLOADS / "regressions.py"]
    assert measured("gate", "--update", *arguments, cwd=tmp_path).code == 0
    same = measured("gate", *arguments, cwd=tmp_path)
    assert same.code == 0 and all(one["metrics"].items() >= one["baseline"].items() for one in same.results)
    changed = measured("gate", *arguments, cwd=tmp_path, env={"CHANGED": "1"}).by_function
    assert changed.keys() == CAUSES.keys()
    for name, (start, words) in CAUSES.items():
        finding = only_finding(changed[name])
        assert finding["message"].startswith(start) and words in json.dumps(finding), (name, finding)


HOSTED = """
    import os, torch
    def train(device):
        cache = torch.zeros(int(os.environ["SIZE"]))
        return lambda: torch.zeros(8, device=device) + len(cache)
"""


@pytest.mark.cuda
def test_tensors_on_the_host_beside_a_card(tmp_path):
    arguments = ["--device", "cuda", "--steps", 32, f"{write(tmp_path / 'work.py', HOSTED)}:train"]
    assert measured("gate", "--update", *arguments, cwd=tmp_path, env={"SIZE": "0"}).code == 0
    finding = only_finding(measured("gate", *arguments, cwd=tmp_path, env={"SIZE": "1048576"}).result)
    assert finding["message"].startswith("Tensors on the host rose from") and finding["value"] >= 2**22
    assert [(site["line"], site["bytes"]) for site in finding["sites"]] == [(3, 2**22)]


def test_another_torch_is_noted():
    result = compare(torch_version="2.14.1")
    assert result.ok and "torch 2.13.0, and this run has 2.14.1" in result.notes[0]
