"""The report about a job that has run out of memory."""

import os
import re
import sys
from pathlib import Path

import pytest
from support import MEMLEAK, WORKLOADS, memleak, needs_emulator, run, write

SCRIPT, MIB = WORKLOADS / "runs_out.py", 2**20


def watch(*words):
    return memleak("watch", "--gpu", "t4:4GiB", "--json", "-", *words)


def the_finding(done):
    assert done.code == 1, done.err
    finding = done.result["findings"][0]
    assert finding["kind"] == "out_of_memory"
    return finding


@needs_emulator
@pytest.mark.parametrize(
    ("cause", "request_mib", "line", "holder", "held_mib"),
    [
        ("leak", 200, "outputs.append(block(200))", "outputs (list", 4000),
        ("too_large", 1024, "block(1024)", "teacher (list", 2700),
        ("large_input", 2500, "scores = block(length)", "batch", 2500),
        ("fragmentation", 1000, "block(1000)", "pieces (list", 1800),
    ],
)
def test_each_reason_is_told_with_the_true_first_holder(cause, request_mib, line, holder, held_mib):
    done = watch(SCRIPT, cause)
    finding, result = the_finding(done), done.result
    assert (finding["cause"], finding["value"]) == (cause, request_mib * MIB)
    assert "torch.empty(" in finding["sites"][0]["source"] and line in result["traceback"]
    assert holder in result["holders"][0]["path"] and result["holders"][0]["bytes"] == held_mib * MIB
    assert result["breakdown"]["moment"] == "out-of-memory"
    assert sum(one["bytes"] for one in result["holders"]) == result["breakdown"]["bytes"]
    assert not any("exception" in one["path"] for one in result["holders"])
    assert [one["kind"] for one in result["findings"][1:]] == ["growth"] * (cause == "leak")
    if cause == "too_large":
        assert re.search(r"memleak fit --gpu t4:4GiB \S*runs_out.py too_large$", finding["hint"])


@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [[SCRIPT, "caught_then_dies"], [sys.executable, SCRIPT, "caught_then_dies"], [SCRIPT, "in_a_child"]],
)
def test_the_moment_is_reported_however_the_job_then_dies(words):
    done = watch(*words)
    assert the_finding(done)["cause"] == "too_large"
    assert "teacher (list" in done.result["holders"][0]["path"]


@needs_emulator
@pytest.mark.slow
def test_a_retry_inside_the_handler_is_blamed_on_the_first_errors_traceback():
    done = watch(SCRIPT, "retries_in_the_handler")
    assert the_finding(done)["cause"] == "leak"
    assert done.result["holders"][0] == {
        "path": "the exception that is being handled -> OutOfMemoryError -> its traceback",
        "bytes": 3300 * MIB,
    }


@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize(("case", "verdict"), [("recovers", "pass"), ("recovers_then_fails", "error")])
def test_a_refusal_that_the_job_has_survived_is_only_a_note(case, verdict):
    result = watch(SCRIPT, case).result
    assert (result["verdict"], result["findings"]) == (verdict, [])
    assert any("failed to allocate 4.88 GiB on cuda:0" in note for note in result["notes"])


@pytest.fixture
def limited():
    """What to put before a command, so that it runs in a control group of 1.5 GiB."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    places = [("memory", own.get("memory"), "memory.limit_in_bytes"), ("", own.get(""), "memory.max")]
    for mount, path, limit in places:
        parent = Path("/sys/fs/cgroup", mount, (path or "none").lstrip("/"))
        group = (parent if parent.exists() else Path("/sys/fs/cgroup", mount)) / f"memleak-test-{os.getpid()}"
        if not (path and (group.parent / limit).exists() and os.access(group.parent, os.W_OK)):
            continue
        group.mkdir()
        try:
            (group / limit).write_text(str(1536 * MIB))
            yield ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"]
        finally:
            group.rmdir()
        return
    pytest.skip("this user can make no control group")


@pytest.mark.slow
def test_the_hosts_holders_are_recorded_before_the_kernel_kills(tmp_path, limited):
    script = write(
        tmp_path / "swells.py",
        """
        import time, torch
        model = torch.nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        frames = []
        while True:
            model(torch.ones(8)).sum().backward()
            optimizer.step()
            frames.append(torch.ones(2**20))
            time.sleep(0.02)
        """,
    )
    done = run([*MEMLEAK, "watch", "--json", "-", *limited, sys.executable, script])
    finding = the_finding(done)
    assert (finding["cause"], finding["device"]) == ("leak", "host")
    assert done.result["holders"][0]["path"].startswith("frames (list")
    assert "Its largest holder is frames (list" in done.err and "SIGKILL" in done.result["reason"]


@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "cause"), [("fast_leak", "leak"), ("large_validation_batch", "large_input")]
)
def test_the_cause_is_told_in_the_warm_up_and_in_a_validation(case, cause):
    assert the_finding(watch(SCRIPT, case))["cause"] == cause


@needs_emulator
@pytest.mark.slow
def test_a_validation_that_fills_the_card_with_graphs_is_told_of_no_grad():
    finding = the_finding(watch(SCRIPT, "validation_with_graphs"))
    assert "torch.no_grad()" in finding["hint"] and "outside the training step" in finding["message"]


@needs_emulator
@pytest.mark.slow
def test_a_backward_pass_that_runs_out_is_not_told_of_no_grad():
    done = watch("--breakdown", SCRIPT, "first_backward")
    assert done.result["breakdown"]["phase"] == "backward" and "no_grad" not in the_finding(done)["hint"]
    assert "grad-mode" not in [one["kind"] for one in done.result["breakdown"]["advice"]]
