"""The pytest plugin, through pytester. One inner run serves many tests, since each imports torch."""

import json
import xml.etree.ElementTree as ElementTree

import pytest
from support import WORKLOADS, needs_sim

LEAK = "import pytest, torch\nKEPT = []\n"


def run_suite(pytester, *arguments):
    report, junit = pytester.path / "out.json", pytester.path / "out.xml"
    done = pytester.runpytest_subprocess(
        "--strict-markers",
        "-o",
        "asyncio_default_fixture_loop_scope=function",
        f"--memleak-json={report}",
        f"--junitxml={junit}",
        *arguments,
    )
    document = ElementTree.parse(junit)
    done.properties = {item.get("name"): item.get("value") for item in document.iter("property")}
    cases = {case.get("name"): case for case in document.iter("testcase")}
    results = {
        result["name"].rpartition("::")[2]: result for result in json.loads(report.read_text())["results"]
    }
    return done, cases, results


def outcome_of(case):
    return next((child.tag for child in case if child.tag in ("failure", "error", "skipped")), "passed")


def failure_of(case):
    return case.find("failure").text


@pytest.mark.parametrize("mode", [["--capture=sys"], ["-n", "2"]], ids=["one process", "xdist"])
def test_markers_and_the_fixture(pytester, mode):
    pytester.makepyfile(test_marked=(WORKLOADS / "marked_tests.py").read_text())
    done, cases, results = run_suite(pytester, "--memleak-device=cpu", "--memleak-html=out.html", *mode)

    expected = {
        name: "failure" if "fails" in name else "skipped" if "skips" in name else "passed" for name in cases
    }
    assert {name: outcome_of(case) for name, case in cases.items()} == expected
    assert len(cases) == 29
    for name in (
        "test_leak_fails",
        "test_async_leak_fails",
        "test_unittest_leak_fails",
        "test_isolated_leak_fails",
    ):
        assert results[name]["findings"][0]["per_step"] == 400
    for text in ("400 B per step", "history.append(torch.zeros(100))", "history (list,"):
        assert text in failure_of(cases["test_leak_fails"])
    assert "not repeatable" in failure_of(cases["test_second_run_fails"])
    assert (results["test_second_run_fails"]["verdict"], results["test_second_run_fails"]["findings"]) == (
        "inconclusive",
        [],
    )
    assert "torch.zeros(1000)" in failure_of(cases["test_peak[fails]"])
    assert [finding["kind"] for finding in results["test_stacked_fails"]["findings"]] == [
        "limit",
        "growth",
        "checkpoint_bloat",
    ]
    assert "no checkpoint" in failure_of(cases["test_nothing_saved_fails"])
    assert "Did you mean 'steps'" in failure_of(cases["test_unknown_argument_fails"])
    assert "test_own_error_fails" not in results and "test_unittest_own_error_fails" not in results
    assert results["test_fixture #2"]["metrics"]["peak_bytes"] == 40
    prefix = "test_marked.py::test_peak[passes]::memleak_"
    assert (done.properties[f"{prefix}peak_bytes"], done.properties[f"{prefix}verdict"]) == ("4000", "pass")
    on_cases = {one.get("name") for case in cases.values() for one in case.iter("property")}
    assert on_cases == {"note"}  # the suite's own; xunit2 forbids them
    done.stdout.fnmatch_lines(["*= memleak =*", "FAIL *test_leak_fails*"])
    assert "test_leak_fails" in (pytester.path / "out.html").read_text()


@pytest.mark.slow
def test_xunit1_has_the_properties_on_each_case(pytester):
    pytester.makepyfile(f"{LEAK}@pytest.mark.memleak_peak(4000)\ndef test_peak(): torch.zeros(1000)")
    _, cases, _ = run_suite(pytester, "--memleak-device=cpu", "-o", "junit_family=xunit1")
    assert cases["test_peak"].find("properties/property[@name='memleak_peak_bytes']").get("value") == "4000"


def test_the_suite_wide_option_keeps_the_outcome_of_what_cannot_repeat(pytester):
    pytester.makeini("[pytest]\nmemleak_all = true\nmemleak_device = cpu\n")
    pytester.makepyfile(
        LEAK + "def test_leaks():\n    KEPT.append(torch.zeros(1))\n"
        "def test_clean():\n    '''\n    >>> 1\n    1\n    '''\n"
        "def test_once(tmp_path):\n    (tmp_path / 'a').mkdir()\n"
    )
    done, _, results = run_suite(pytester, "--doctest-modules")
    done.assert_outcomes(passed=3, failed=1)
    assert [results[name]["verdict"] for name in ("test_leaks", "test_clean", "test_once")] == [
        "fail",
        "pass",
        "inconclusive",
    ]
    done.stdout.fnmatch_lines(["*test_once: The test is not repeatable*FileExistsError*"])


def test_a_benchmark_is_measured_in_a_separate_pass(pytester, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it would switch benchmarks off
    pytester.makepyfile(
        LEAK
        + """
BODIES = []
@pytest.mark.memleak(steps=32, device="cpu")
def test_clean(benchmark):
    BODIES.append(1)
    assert len(benchmark(torch.zeros, 100)) == 100 and BODIES == [1]
@pytest.mark.memleak(steps=32, device="cpu")
def test_leaks(benchmark):
    benchmark.pedantic(lambda size: KEPT.append(torch.zeros(size)), setup=lambda: ((10,), {}), rounds=3)
@pytest.mark.memleak
def test_never_benchmarks(benchmark):
    pass
"""
    )
    done, cases, _ = run_suite(pytester, "--benchmark-json=bench.json", "--benchmark-max-time=0.01")
    done.assert_outcomes(passed=1, failed=2)
    assert "never called the benchmark" in failure_of(cases["test_never_benchmarks"])
    saved = {
        entry["name"]: entry for entry in json.loads((pytester.path / "bench.json").read_text())["benchmarks"]
    }
    assert (
        saved["test_clean"]["extra_info"]["memleak_step_peak_bytes"] == 400
        and saved["test_clean"]["stats"]["mean"] > 0
    )
    assert saved["test_leaks"]["extra_info"]["memleak_tensor_per_step"] == 40


@pytest.mark.slow
def test_a_baseline_gates_the_tests(pytester, monkeypatch):
    pytester.makepyfile(
        """
        import os, pytest, torch
        @pytest.mark.memleak(limits={"peak_bytes": "1GiB"})
        def test_repeated():
            torch.zeros(int(os.environ["SIZE"]))
        @pytest.mark.memleak
        def test_only_for_leaks():
            torch.zeros(int(os.environ["SIZE"]))
        def test_measured(memleak_probe):
            with memleak_probe.measure():
                torch.zeros(int(os.environ["SIZE"]))
        """
    )
    monkeypatch.setenv("SIZE", "10000")
    missing = pytester.runpytest_subprocess("--memleak-baseline=base.json")
    assert missing.ret == pytest.ExitCode.USAGE_ERROR and "--memleak-update" in missing.stderr.str()
    flags = ["--memleak-baseline=base.json", "--memleak-device=cpu"]
    run_suite(pytester, *flags, "--memleak-update")[0].assert_outcomes(passed=3)
    done, _, results = run_suite(pytester, *flags)
    done.assert_outcomes(passed=3)
    assert not any(result["notes"] for result in results.values())
    monkeypatch.setenv("SIZE", "20000")
    done, cases, results = run_suite(pytester, *flags)
    done.assert_outcomes(failed=2, passed=1)
    assert results["test_repeated"]["findings"][0]["kind"] == "regression"
    assert "peak_bytes rose" in results["test_only_for_leaks"]["notes"][0]
    assert "torch.zeros(int(" in failure_of(cases["test_repeated"])
    pytester.makepyfile("def test_repeated(): pass")
    done, _, results = run_suite(pytester, *flags)
    assert (
        done.ret == pytest.ExitCode.TESTS_FAILED
        and "marker may have been removed" in results["test_repeated"]["reason"]
    )


@needs_sim
def test_the_whole_process_can_choose_sim(pytester):
    pytester.makepyfile(
        """
        import memleak, torch
        def test_sim(memleak_probe):
            with memleak.measure("sim") as usage:
                torch.zeros(10, device=memleak_probe.device)
            assert usage.peak_bytes == 40
        """
    )
    pytester.runpytest_subprocess("--memleak-device", "sim").assert_outcomes(passed=1)


def test_a_suite_without_markers_imports_next_to_nothing(pytester):
    pytester.makepyfile(
        """
        import sys
        def test_plain():
            assert "torch" not in sys.modules
            loaded = sorted(name for name in sys.modules if name.startswith("memleak"))
            assert loaded == ["memleak", "memleak.pytest_plugin"]
        """
    )
    done = pytester.runpytest_subprocess()
    done.assert_outcomes(passed=1)
    done.stdout.no_fnmatch_line("*= memleak =*")
