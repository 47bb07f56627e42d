"""A job gets its report however it ends, and its signals and terminal stay its own."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import time
import uuid

import pytest
from support import MEMLEAK, WORKLOADS, measured, memleak, only_finding, survivors, write

SCRIPT = WORKLOADS / "endless.py"


@contextlib.contextmanager
def trained(folder, *habits, flags=()):
    """Watch the script until it has taken its steps. Nothing of it may be left afterwards."""
    marker = uuid.uuid4().hex
    (folder / "tmp").mkdir()
    with subprocess.Popen(
        [*MEMLEAK, "watch", "--device", "cpu", "--json", "out.json", *flags, SCRIPT, *habits],
        cwd=folder,
        env=os.environ | {"MEMLEAK_TEST_MARKER": marker, "TMPDIR": str(folder / "tmp")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as job:
        try:
            job.script = int(job.stdout.readline())
            yield job
            deadline = time.monotonic() + 30
            while survivors(marker) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert survivors(marker) == [] and list(folder.glob("tmp/memleak-*")) == []
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def saved(folder):
    (result,) = json.loads((folder / "out.json").read_text())["results"]
    return result


def assert_is_the_leak(result):
    finding = only_finding(result)
    assert (result["steps"], finding["per_step"]) == (1495, 12004)
    assert finding["sites"][0]["source"] == "kept.append(torch.zeros(3001))"
    assert finding["retainers"][0].startswith("kept (list")


def test_kill_9_of_the_script_gives_the_report_and_the_leak_was_announced_once(tmp_path):
    with trained(tmp_path, "child") as job:
        os.kill(job.script, signal.SIGKILL)
        _, err = job.communicate(timeout=60)
    assert job.returncode == 1 and "killed by SIGKILL" in saved(tmp_path)["reason"]
    assert_is_the_leak(saved(tmp_path))
    (warning,) = [line for line in err.splitlines() if line.startswith("memleak:")]
    assert "endless.py:28" in warning and "runs out of memory in about" in warning


@pytest.mark.parametrize(("send", "name"), [(os.kill, "SIGTERM"), (os.killpg, "SIGHUP")])
def test_a_schedulers_signal_ends_the_script_and_not_the_report(tmp_path, send, name):
    with trained(tmp_path) as job:
        send(job.pid, signal.Signals[name])
        assert job.wait(60) == 1
    assert f"ended by {name}" in saved(tmp_path)["reason"]
    assert_is_the_leak(saved(tmp_path))


@pytest.mark.parametrize(("send", "name"), [(os.kill, "SIGUSR1"), (os.killpg, "SIGINT")])
@pytest.mark.slow
def test_a_signal_reaches_the_scripts_handler_once(tmp_path, send, name):
    with trained(tmp_path, "handles") as job:
        send(job.pid, signal.Signals[name])
        assert job.communicate(timeout=60)[0] == f"{name}\n"
    assert saved(tmp_path)["reason"] is None
    assert_is_the_leak(saved(tmp_path))


def test_a_segfault_gets_the_findings_and_its_line(tmp_path):
    with trained(tmp_path, "segfault") as job:
        assert job.wait(60) == 1
    result = saved(tmp_path)
    assert "SIGSEGV" in result["reason"] and 'endless.py", line 32' in result["traceback"]
    assert_is_the_leak(result)


@pytest.mark.slow
def test_the_timeout_fires_in_a_deadlock(tmp_path):
    with trained(tmp_path, "deadlock", flags=["--timeout", "12"]) as job:
        assert job.wait(60) == 3
    result = saved(tmp_path)
    assert "timed out" in result["reason"] and 'endless.py", line 34' in result["traceback"]
    assert result["findings"][0]["per_step"] == 12004


def test_captures_are_judged_while_the_job_runs_and_after_kill_9_of_memleak(tmp_path):
    with trained(tmp_path, flags=["--capture", "kept"]) as job:
        during = memleak("report", "--json", "-", tmp_path / "kept")
        job.kill()
        os.kill(job.script, signal.SIGKILL)
    after = memleak("report", "--json", "-", tmp_path / "kept")
    assert (during.code, after.code) == (1, 1)
    assert any("still running" in note for note in during.result["notes"])
    assert "lost its supervisor, which was killed" in after.result["reason"]
    assert_is_the_leak(during.result)
    assert_is_the_leak(after.result)


def test_kept_captures_give_the_results_of_the_run_and_verbose_says_why(tmp_path):
    source = """
        import memleak, torch
        @memleak.scenario(expect=["growth"])
        def leaks():
            kept = []
            return lambda: kept.append(torch.zeros(10))
        @memleak.scenario
        def flat():
            return lambda: None
    """
    target, kept = write(tmp_path / "two.py", source), tmp_path / "kept"
    done = measured("run", "--verbose", "--capture", kept, target)
    assert [(result["verdict"], result["ok"]) for result in done.results] == [("fail", True), ("pass", True)]
    assert memleak("report", "--json", "-", kept).results == done.results
    for decision in ("suspected: Tensor memory", "diagnosing", "nothing grows", "measuring stopped: settled"):
        assert decision in done.err
    again = memleak("run", "--capture", kept, target)
    assert again.code == 2 and "captures of an earlier run" in again.err


def test_a_folder_without_captures_exits_2(tmp_path):
    done = memleak("report", tmp_path)
    assert done.code == 2 and "has no captures" in done.err


def test_pdb_and_ctrl_c_work_on_a_terminal(tmp_path):
    source = """
        import os, pdb, time
        answer = 6 * 7
        pdb.Pdb(nosigint=True).set_trace()
        try:
            print("waiting", os.isatty(0), os.isatty(1), os.tcgetpgrp(0) == os.getpgrp())
            time.sleep(60)
        except KeyboardInterrupt:
            print("caught")
    """
    script, (ours, theirs), seen = write(tmp_path / "debugged.py", source), pty.openpty(), b""
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(["setsid", "--ctty", "--wait", *MEMLEAK, "watch", script], **streams) as job:
        os.close(theirs)
        dialogue = [(b"(Pdb)", b"p answer\n"), (b"42", b"c\n"), (b"waiting True True True", b"\x03")]
        for awaited, reply in [*dialogue, (b"caught", b"")]:
            while awaited not in seen:
                seen += os.read(ours, 4096)
            os.write(ours, reply)
            seen = seen.partition(awaited)[2]
        assert job.wait(60) == 3
    os.close(ours)
