"""`memleak gate` and the baseline file."""

import dataclasses
import json
import shutil

import pytest
from support import measured, memleak, write

from memleak.gate.baselines import Baseline, Comparison, entry_of, load_baseline
from memleak.model.results import Result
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
        3,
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
    assert (done.code, set(findings)) == (1, {"peak_bytes", "step_peak_bytes", "setup_peak_bytes", "error"})
    peak = findings["peak_bytes"]
    assert (peak["kind"], peak["value"], peak["limit"]) == ("regression", 804_000, pytest.approx(424_200))
    assert [(site["line"], site["bytes"]) for site in peak["sites"]] == [(8, 400_000)]


def test_a_baseline_without_a_breakdown_gives_the_lines_at_the_peak(project):
    document = json.loads((project / "base.json").read_text()) | {"schema": 1}
    del document["workloads"]["jobs/work.py:train"]["cpu"]["breakdown"]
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
        (('"schema": 3', '"schema": 99'), "newer memleak"),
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


def test_another_torch_is_noted():
    result = compare(torch_version="2.14.1")
    assert result.ok and "torch 2.13.0, and this run has 2.14.1" in result.notes[0]
