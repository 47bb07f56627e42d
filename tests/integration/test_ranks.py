"""Several ranks on loopback: `--ranks`, and `watch` under torchrun."""

import json
import socket
import subprocess
import sys
import uuid

import pytest
from support import WORKLOADS, measured, only_finding, survivors

SCRIPT = WORKLOADS / "on_ranks.py"


def on_two_ranks(command, *arguments):
    marker = uuid.uuid4().hex
    done = measured(command, "--ranks", 2, *arguments, env={"MEMLEAK_TEST_MARKER": marker})
    assert survivors(marker) == []
    return done


def assert_rank_1_leaks(results):
    healthy, leaking = results
    assert (healthy["rank"], healthy["verdict"], leaking["rank"]) == (0, "pass", 1), healthy["reason"]
    assert healthy["steps"] == leaking["steps"]
    finding = only_finding(leaking)
    assert (finding["per_step"], finding["sites"][0]["source"]) == (12004, "kept.append(torch.zeros(3001))")
    assert "Rank 1 differs" in leaking["notes"][0]


def assert_rank_1_is_named(results, cause):
    bystander, culprit = results
    assert (bystander["verdict"], culprit["verdict"]) == ("error", "error")
    assert "because rank 1" in bystander["reason"], results
    assert culprit["reason"].startswith("Rank 1 ") and cause in culprit["reason"]


def test_all_ranks_run_longer_together_and_the_leak_is_pinned_to_one():
    done = on_two_ranks("run", f"{SCRIPT}:leaks")
    assert done.code == 1 and done.results[0]["steps"] >= 1024
    assert_rank_1_leaks(done.results)


@pytest.mark.slow
def test_a_rank_that_fails_is_named():
    causes = {
        "raises": "ZeroDivisionError",
        "dies": "SIGKILL",
        "vanishes": "exit code 0",
        "hangs": "timed out",
    }
    done = on_two_ranks("run", "--timeout", 10, *(f"{SCRIPT}:{function}" for function in causes))
    assert done.code == 3
    for number, cause in enumerate(causes.values()):
        assert_rank_1_is_named(done.results[2 * number : 2 * number + 2], cause)


def test_watch_starts_the_ranks():
    done = on_two_ranks("watch", "--steps", 40, SCRIPT, "leak")
    assert done.code == 1
    assert_rank_1_leaks(done.results)


@pytest.mark.parametrize(
    ("fault", "cause"), [("raise", "ZeroDivisionError"), ("die", "SIGKILL"), ("hang", "timed out")]
)
@pytest.mark.slow
def test_watch_names_the_rank_that_fails(fault, cause):
    done = on_two_ranks("watch", *(["--timeout", 15] if fault == "hang" else []), SCRIPT, fault)
    assert done.code == 3
    assert_rank_1_is_named(done.results, cause)


@pytest.mark.parametrize("fault", ["leak", "raise"])
@pytest.mark.slow
def test_two_torchrun_agents_give_one_report(tmp_path, monkeypatch, fault):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    agents = [
        subprocess.Popen(
            [
                *torchrun,
                f"--node-rank={node}",
                "-m",
                "memleak",
                "watch",
                "--json",
                f"node-{node}.json",
                SCRIPT,
                fault,
            ],
            cwd=tmp_path,
        )
        for node in (0, 1)
    ]
    try:
        assert [agent.wait(200) for agent in agents] == [1, 1]
    finally:
        for agent in agents:
            agent.terminate()
    assert [path.name for path in tmp_path.iterdir()] == ["node-0.json"]
    results = json.loads((tmp_path / "node-0.json").read_text())["results"]
    if fault == "leak":
        assert_rank_1_leaks(results)
    else:
        assert_rank_1_is_named(results, "ZeroDivisionError")
