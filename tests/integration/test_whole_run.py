"""A verdict on a script covers all of it: late steps, the ends of epochs, and what follows training."""

import re

import pytest
from support import WORKLOADS, measured, only_finding

slow = pytest.mark.slow


def watch(function, *arguments, options=()):
    return measured("watch", *options, WORKLOADS / "jobs.py", function, *arguments).result


def source_of(finding):
    return finding["sites"][0]["source"]


@pytest.mark.parametrize(
    "function",
    [
        *(pytest.param(name, marks=slow) for name in ("late", "epochs", "evaluation")),
        pytest.param("evaluation_in_a_call", marks=slow),
        "generation",
    ],
)
def test_the_healthy_job_passes_and_says_what_that_covers(function):
    result = watch(function)
    assert result["verdict"] == "pass", result["reason"] or result["findings"]
    coverage = result["coverage"]
    assert coverage["steps"] >= result["steps"] > 0 and coverage["seconds"] > 0
    assert (coverage["processes"], coverage["is_cut_short"]) == (1, False)
    assert coverage["smallest_rates"].keys() == {"tensor", "python", "native", "resident"}


def test_a_leak_that_starts_late():
    finding = only_finding(watch("late", "leak"))
    assert (finding["per_step"], source_of(finding)) == (12004, "hard_examples.append(torch.zeros(3001))")
    assert "hard_examples" in finding["retainers"][0]


@slow
def test_a_leak_once_an_epoch_has_its_period_and_line():
    finding = only_finding(watch("epochs", "leak"))
    assert (finding["period"], finding["per_step"]) == (60, 2000)
    assert source_of(finding) == "Tracker.best.append(torch.zeros(30_000))"
    assert "best (list" in finding["retainers"][0]


@slow
def test_python_data_once_an_epoch():
    finding = only_finding(watch("epochs_of_python_data"))
    assert finding["resource"] == "python" and finding["period"] == pytest.approx(100, rel=0.25)
    assert finding["per_step"] == pytest.approx(20_000 * 40 / 100, rel=0.25)
    assert "kept (list" in finding["retainers"][0]


def test_the_last_evaluation_is_judged():
    finding = only_finding(watch("evaluation", "leak"))
    assert finding["phase"].startswith("the last evaluation") and finding["per_step"] == 3200
    assert source_of(finding) == "output = model(torch.ones(50, 16))"
    assert "kept (list" in finding["retainers"][0]


@slow
def test_a_limit_holds_after_the_last_step():
    finding = only_finding(watch("late_peak", options=["--limit", "peak_bytes=1MiB"]))
    assert finding["value"] > 4 * 2**20 and source_of(finding) == "torch.zeros(2**20).sum()"


@slow
def test_a_leak_under_a_sawtooth():
    finding = only_finding(watch("generation", "leak"))
    assert finding["per_step"] == pytest.approx(64, rel=0.3) and "torch.cat" in source_of(finding)


@slow
def test_a_log_of_plain_data_is_a_note_with_its_line():
    result = watch("log")
    assert result["verdict"] == "pass", result["reason"] or result["findings"]
    assert any(
        "Python data grows by" in note and "jobs.py:" in note and "history" in note
        for note in result["notes"]
    )


@slow
def test_strict_fails_that_log():
    finding = only_finding(watch("log", options=["--strict"]))
    assert finding["resource"] == "python" and source_of(finding).startswith("history.append(")


def test_kept_losses_cost_their_graphs_at_the_line_that_keeps_them():
    finding = only_finding(watch("kept_losses"))
    assert finding["resource"] == "graph" and source_of(finding) == "losses.append(loss)"
    assert 40 * 300 < finding["per_step"] < 40 * 1500  # two nodes for each layer


@pytest.mark.parametrize("steps", [40, pytest.param(100, marks=slow), 300])
def test_a_hook_on_each_step_is_no_log_however_soon_the_script_ends(steps):
    finding = only_finding(watch("hooks", steps))
    assert source_of(finding).startswith("layer.register_forward_hook(")
    assert all(site["file"].endswith("jobs.py") for site in finding["sites"])
    (items,) = re.findall(r"layer._forward_hooks \(OrderedDict, (\d+) items", finding["retainers"][0])
    if counted_at := finding["retainers_step"]:
        assert int(items) == counted_at + 5
    else:
        assert int(items) > 0.85 * steps
    assert 0 < finding["sites_steps"] < steps / 2


def test_a_diagnosis_that_the_end_cuts_short_blames_nothing():
    result = watch("hooks", 27)
    finding = only_finding(result)
    assert (finding["sites"], finding["retainers"]) == ([], []) and "hooks" in finding["hint"]
    assert any("ended before the growth was traced" in note for note in result["notes"])


@pytest.mark.parametrize("steps", [60, pytest.param(150, marks=slow)])
def test_a_window_that_has_yet_to_fill_is_no_leak(steps):
    result = watch("window", steps)
    assert result["verdict"] == "inconclusive", result["findings"]
    assert "stops at 200 items, after about 200 steps and 800 KiB" in result["reason"]


def test_a_diagnosis_keeps_no_local_of_the_loop_alive():
    result = watch("window_of_losses")
    assert result["verdict"] == "pass", result["reason"] or result["findings"]
    assert result["metrics"]["resident_bytes"] < 1.1 * 4096 * 16 * 4


@pytest.mark.parametrize(
    ("epochs", "length"), [(2, 20), *(pytest.param(*case, marks=slow) for case in ((2, 100), (4, 100)))]
)
def test_what_an_epoch_frees_and_the_latest_validation_are_no_leak(epochs, length):
    result = watch("validation", epochs, length)
    assert result["verdict"] in (["pass"] if epochs > 2 else ["pass", "inconclusive"]), result["findings"]


@pytest.mark.parametrize(
    ("epochs", "length"), [(10, 20), *(pytest.param(*case, marks=slow) for case in ((5, 100), (8, 100)))]
)
def test_kept_validations_are_not_blamed_on_what_grew_in_the_first_epoch(epochs, length):
    finding = only_finding(watch("validation", epochs, length, "leak"))
    assert (finding["per_step"], source_of(finding)) == (51200 / length, "return torch.cat(outputs)")
    assert "history (list" in finding["retainers"][0]
