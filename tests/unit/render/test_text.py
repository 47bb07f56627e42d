from dataclasses import replace

import pytest
from render import samples
from render.samples import growth, healthy, leaking, series

from memleak.model.breakdown import Breakdown
from memleak.model.results import Finding, Series, Table
from memleak.model.site import Site
from memleak.render.text import describe
from memleak.render.trends import BARS, result_sparkline, series_at_fault, sparkline
from memleak.render.wording import metric_change, split_variant
from memleak.system.errors import CheckFailed


def test_raise_for_findings_carries_the_whole_diagnosis():
    with pytest.raises(CheckFailed) as raised:
        leaking().raise_for_findings()
    assert str(raised.value).splitlines() == [
        "FAIL  train.py:faulty",
        "      Tensor memory on cpu grows by 4 MiB per step.   ▁▂▃▄▅▆▇█",
        "      allocated at   train.py:31   512 MiB   loss = criterion(model(x), y)",
        "      kept alive by  meter.total -> grad_fn (512 chained nodes) -> saved tensors",
        "      out of memory  in about 19,400 steps",
        "      hint           add loss.detach() or loss.item() to the total, not loss",
        "      measured       128 steps on cpu: peak 548 MiB",
    ]


def test_an_error_shows_its_reason_and_traceback():
    text = describe(samples.crashed())
    assert "The workload raised ValueError: no data" in text
    assert '\n        File "crash.py", line 3, in train\n' in text
    assert "measured" not in text


def test_a_finding_other_than_the_expected_one_names_both():
    text = describe(leaking(expected=["limit:peak_bytes"]))
    assert "Expected a limit:peak_bytes finding, which did not appear." in text
    assert "Found growth:tensor, but expected only limit:peak_bytes." in text


def test_ten_rows_then_a_count():
    sites = [Site("a.py", line, 0) for line in range(13)]
    text = describe(
        leaking(findings=[growth(sites=sites, retainers=["kept"] * 14)], tables=samples.bloated().tables)
    )
    assert (text.count("a.py:"), text.count("kept\n"), text.count("layer.")) == (10, 10, 10)
    assert all(f"and {count} more" in text for count in (3, 4, 2))
    assert "more" not in describe(samples.bloated(rows=10))


def test_sites_are_labelled_and_measured_by_what_they_hold():
    assert "opened at      loader.py:9   256   files" in describe(samples.leaking_descriptors())
    assert "grows at  " in describe(leaking(findings=[growth(resource="graph")]))
    assert "at the peak    model.py:7   6 MiB" in describe(samples.regressed())
    assert "worst keys     layer.0.weight" in describe(samples.bloated())
    assert "allocated at   a.py:1\n" in describe(leaking(findings=[growth(sites=[Site("a.py", 1, 0)])]))


def test_only_paths_below_the_working_folder_are_shortened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sites = [Site(f"{tmp_path}/pkg/a.py", 1, 0), Site(f"{tmp_path}-other/b.py", 2, 0)]
    text = describe(leaking(findings=[growth(sites=sites)]))
    assert " pkg/a.py:1" in text
    assert f" {tmp_path}-other/b.py:2" in text


def test_odd_metrics_and_ragged_tables():
    metrics = {"peak_bytes": float("nan"), "error": float("inf"), "loss": 0.012345}
    text = describe(
        healthy(metrics=metrics, tables=[Table("T", ["key", "size_bytes"], [["a"], ["b", 2048, 1]])])
    )
    assert "peak NaN, error inf, loss 0.01235" in text
    assert text.splitlines()[-2:] == ["      a", "      b    2 KiB"]


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({"device": "sim:0"}, ("tensor", "sim:0")),
        ({"device": "cpu"}, ("tensor", "cpu")),
        ({"resource": "graph"}, ("native", "host")),
        ({"kind": "cycle", "device": "sim:0"}, ("collected", "sim:0")),
        ({"kind": "fragmentation", "device": "sim:0"}, ("reserved", "sim:0")),
        ({"resource": "thread"}, None),
        ({"kind": "limit"}, None),
    ],
)
def test_a_finding_maps_to_its_series(changes, wanted):
    names = [
        ("tensor", "sim:0"),
        ("tensor", "cpu"),
        ("native", "host"),
        ("collected", "sim:0"),
        ("reserved", "sim:0"),
    ]
    result = leaking(series=[series(name=name, device=device) for name, device in names])
    found = series_at_fault(result, growth(**changes))
    assert (found and (found.name, found.device)) == wanted


def test_a_sparkline_follows_the_floor_after_warm_up():
    steps = list(range(-7, 129))
    values = [10**9 if step <= 0 else 128 * step + samples.MIB * (step % 2) for step in steps]
    assert sparkline(Series("tensor", "cpu", "bytes", steps, values), BARS) == BARS


def test_steady_growth_is_a_straight_line_however_it_was_sampled():
    steps = sorted({round(1.04**power) for power in range(180)})
    assert sparkline(Series("python", "host", "bytes", steps, [200 * step for step in steps]), BARS) == BARS


def test_a_pass_is_drawn_against_its_whole_level():
    steps = list(range(129))
    warmed_up = Series("tensor", "cpu", "bytes", steps, [800 if step < 9 else 1000 for step in steps])
    assert result_sparkline(healthy(series=[warmed_up]), BARS) == "▁▂▂▂▂▂▂▂"


def test_evidence_from_part_of_the_run_says_so():
    text = describe(leaking(findings=[growth(sites_steps=16, retainers_step=1200)]))
    assert "growth over 16 traced steps" in text and "as of step 1,200" in text
    assert "traced" not in describe(leaking()) and "as of" not in describe(leaking())


def test_lines_that_raise_several_peaks_are_listed_once():
    sites = [Site("model.py", 41, 2048), Site("model.py", 42, 1024)]
    rises = [Finding("regression", "It rose.", sites=one, sites_show_change=True) for one in (sites, sites)]
    text = describe(leaking(findings=[*rises, replace(rises[0], sites=sites[::-1])]))
    assert (text.count("model.py:41"), text.count("the same lines")) == (2, 1)


@pytest.mark.parametrize(("steps", "wanted"), [(0, ""), (1, ""), (2, "▁▁▁▁████")])
def test_a_sparkline_of_few_points(steps, wanted):
    assert sparkline(series(8, steps=steps), BARS) == wanted


@pytest.mark.parametrize(
    ("before", "now", "wanted"),
    [
        (100, 100, "same"),
        (100, 50, "-50.0%"),
        (0, 4096, "+4 KiB"),
        (10**9, 10**9 - 4, "-4 B"),
        (1, float("nan"), ""),
    ],
)
def test_change_from_the_baseline(before, now, wanted):
    result = replace(healthy(), metrics={"peak_bytes": now}, baseline={"peak_bytes": before})
    assert metric_change(result, "peak_bytes") == wanted


@pytest.mark.parametrize(
    "name", ["a.py::test_b", "a.py::test_b[cuda:0]", r"C:\runs\a.pt", "12:30/a.pt", "plain"]
)
def test_a_colon_in_a_path_or_node_id_starts_no_variant(name):
    assert split_variant(name) == (name, "")


def test_a_list_of_holders_is_not_called_a_pass():
    assert describe(replace(healthy(), name="holders", steps=0)).startswith("INFO  holders")


def test_the_time_until_memory_runs_out_is_shown_only_where_it_matters():
    def shows_it(steps, **changes):
        result = replace(
            leaking(), findings=[replace(leaking().findings[0], steps_until_full=steps)], **changes
        )
        return "in about" in describe(result)

    after_the_error = Breakdown(1, "forward", {"other": 1}, [], [], "after-out-of-memory")
    assert [shows_it(10**7), shows_it(10**9), shows_it(3, breakdown=after_the_error)] == [True, False, False]
