"""However a workload ends, there is a result with its cause, and nothing is left behind."""

import json
import os
import signal
import subprocess
import time
import uuid

import psutil
import pytest
from support import MEMLEAK, WORKLOADS, measured, memleak, only_finding, survivors, write


@pytest.fixture(scope="module")
def surroundings(tmp_path_factory):
    return {"TMPDIR": str(tmp_path_factory.mktemp("tmp")), "MEMLEAK_TEST_MARKER": uuid.uuid4().hex}


@pytest.fixture(scope="module")
def done(surroundings):
    return measured("run", "faults.py", cwd=WORKLOADS, env=surroundings)


@pytest.fixture(scope="module")
def results(done):
    return done.by_function


@pytest.mark.parametrize(
    ("function", "cause", "frame"),
    [
        ("raises", "raised ValueError: bad [batch]", "in _raise"),
        ("exits_with_zero", "called sys.exit(0)", "in exits_with_zero"),
        ("exits_the_process", "ended its process with exit code 0", None),
        ("segfaults", "SIGSEGV", "in segfaults"),
        ("is_killed", "SIGKILL", None),
    ],
)
def test_a_workload_that_dies_is_an_error_with_its_samples(results, function, cause, frame):
    result = results[function]
    assert (result["verdict"], result["ok"], result["steps"]) == ("error", False, 19)
    assert cause in result["reason"] and "in step 20" in result["reason"]
    assert result["series"][0]["steps"][-19:] == list(range(1, 20))
    if frame:
        assert frame in result["traceback"] and "memleak/runner" not in result["traceback"]


def test_an_error_comes_with_the_last_output_in_the_terminal_alone(done, results):
    assert "the last words" in done.err and "the last words" not in str(results["raises"]["notes"])
    assert "KeyError: 'no such layer' (during set-up" in results["raises_in_set_up"]["reason"]


def test_a_workload_that_ends_early_does_not_pass(results):
    assert results["ends_after_one_step"]["verdict"] == "inconclusive"
    assert results["ends_before_its_steps"]["verdict"] == "inconclusive"
    assert "Only 55 of the 100 steps ran" in results["ends_before_its_steps"]["reason"]


@pytest.mark.parametrize(
    "function", ["forks_and_the_child_runs_on", "leaves_things_running", "floods_its_output", "is_healthy"]
)
def test_bad_manners_do_not_change_the_verdict(results, function):
    assert results[function]["verdict"] == "pass"


def test_nothing_is_left_behind(results, surroundings):
    assert survivors(surroundings["MEMLEAK_TEST_MARKER"]) == []
    assert os.listdir(surroundings["TMPDIR"]) == []


def test_a_fast_leak_is_stopped_and_reported(results):
    result = results["leaks_very_fast"]
    assert only_finding(result)["per_step"] == 2**28
    assert result["metrics"]["resident_bytes"] < psutil.virtual_memory().total
    assert only_finding(results["runs_out_of_descriptors"])["resource"] == "fd"


def test_the_verdict_stands_when_the_diagnosis_dies(results):
    result = results["crashes_during_the_diagnosis"]
    assert only_finding(result)["per_step"] == pytest.approx(10_050, rel=0.01)
    assert "SIGABRT" in result["notes"][-1]


def test_a_hang_is_reported_with_its_line():
    done = measured("run", "faults.py:hangs", "faults.py:is_healthy", "--timeout", 4, cwd=WORKLOADS)
    hung, healthy = done.results
    assert (done.code, hung["verdict"], healthy["verdict"]) == (3, "error", "pass")
    assert "timed out after 4 s (in step 20)" in hung["reason"]
    assert "in hangs" in hung["traceback"]


def test_a_file_that_fails_to_import_does_not_stop_the_others(tmp_path):
    write(tmp_path / "broken.py", "import no_such_library\n")
    done = measured("run", tmp_path / "broken.py", WORKLOADS / "faults.py:is_healthy")
    assert (done.code, [result["verdict"] for result in done.results]) == (3, ["error", "pass"])
    assert "no_such_library" in done.results[0]["reason"]


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_or_file(tmp_path, sent):
    marker, started, temporary = uuid.uuid4().hex, tmp_path / "started", tmp_path / "tmp"
    temporary.mkdir()
    process = subprocess.Popen(
        [*MEMLEAK, "run", "faults.py:announces_itself_and_idles", "faults.py:is_healthy", "--json", "-"],
        cwd=WORKLOADS,
        env=os.environ | {"TMPDIR": str(temporary), "MEMLEAK_TEST_MARKER": marker, "STARTED": str(started)},
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not started.exists() and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(sent)
    output = process.communicate(timeout=60)[0]
    if sent == signal.SIGKILL:  # the clean-up then falls to the worker's parent
        for _ in range(200):
            time.sleep(0.05 * bool(survivors(marker)))
    else:
        first, second = json.loads(output)["results"]
        assert (process.returncode, first["verdict"], second["verdict"]) == (3, "error", "error")
        assert "interrupted" in first["reason"] and first["series"][0]["values"]
    assert survivors(marker) == []
    assert os.listdir(temporary) == []


def test_an_unwritable_report_is_refused_before_the_run(tmp_path):
    write(tmp_path / "w.py", "open('ran', 'w').close()\ndef f():\n    yield\n")
    done = memleak("run", "w.py:f", "--json", "w.py/out.json", cwd=tmp_path)
    assert done.code == 2 and "Cannot write w.py/out.json" in done.err
    assert not (tmp_path / "ran").exists()
