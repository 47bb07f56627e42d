"""The verdict on made-up captures, by how their process ended and what its children did."""

import signal

import pytest
from captures import recording_of

from memleak.analysis.verdict import judge
from memleak.capture.records import Cause, Child, Ending, Failure, Role, Room, Stop

MIB = 2**20


def leak(step):
    return MIB * step


def failure(is_out_of_memory):
    return {"stop": Stop.FAILED, "failure": Failure("raised E", "Traceback", 0, is_out_of_memory, False)}


@pytest.mark.parametrize(
    ("ending", "status", "if_flat", "if_growing"),
    [
        (Ending(Cause.ITSELF), {"stop": Stop.ENDED}, "pass", "fail"),
        (Ending(Cause.NOTHING), {}, "pass", "fail"),
        (Ending(Cause.ITSELF, exit_code=-signal.SIGKILL), {}, "error", "fail"),
        (Ending(Cause.LOST), {}, "error", "fail"),
        (Ending(Cause.TIMEOUT), {}, "error", "error"),
        (Ending(Cause.ITSELF, exit_code=7), {}, "error", "error"),
        (Ending(Cause.ITSELF), failure(True), "error", "fail"),
        (Ending(Cause.ITSELF), failure(False), "error", "error"),
    ],
)
def test_each_ending(ending, status, if_flat, if_growing):
    assert judge(recording_of(200, role=Role.SCRIPT, status=status), (), ending).verdict == if_flat
    growing = recording_of(200, role=Role.SCRIPT, status=status, tensor=leak)
    assert judge(growing, (), ending).verdict == if_growing


def test_too_few_steps_are_no_pass():
    result = judge(recording_of(5, role=Role.SCRIPT, status={"stop": Stop.ENDED}))
    assert result.verdict == "inconclusive" and "this run had 5" in result.reason
    assert "run 37 steps or more, of which 5 warm up" in result.reason


def worker(number, started=0, **series):
    return recording_of(200, role=Role.HELPER, status={"child": Child(f"w{number}", "w", started)}, **series)


def test_siblings_share_one_finding():
    result = judge(recording_of(200), [worker(0, tensor=leak), worker(1, tensor=leak), worker(2)])
    (finding,) = result.findings
    assert (finding.process, finding.per_step) == (
        "w0",
        MIB,
    ) and "and 1 more with the same finding" in finding.message


@pytest.mark.parametrize(("name", "verdict"), [("tensor", "pass"), ("copied", "fail")])
def test_a_restart_frees_what_a_worker_kept_but_its_successor_copies_again(name, verdict):
    first = worker(0, **{name: leak})
    second = worker(0, first.header.beat + 1, **{name: leak})
    assert judge(recording_of(200), [first, second]).verdict == verdict


def test_growth_that_is_folded_into_its_cause_is_noted():
    result = judge(recording_of(200, tensor=leak, blocks=lambda step: step, native=lambda step: 600 * step))
    assert len(result.findings) == 1 and "The native heap also grows, by 600 B per step" in result.notes[-1]


def test_the_heap_that_comes_with_kept_tensors_uses_up_the_host_too():
    status = {"stop": Stop.ENDED, "room": Room({"cpu": 10**6})}
    growing = {
        "tensor": lambda step: 4 * step,
        "blocks": lambda step: step,
        "native": lambda step: 996 * step,
    }
    (finding,) = judge(recording_of(200, role=Role.SCRIPT, status=status, **growing)).findings
    assert (finding.per_step, finding.steps_until_full) == (4, 1000)
