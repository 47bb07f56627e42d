"""`check` and `measure` in the user's own process."""

import gc
import itertools
import pkgutil
import sys
import warnings

import pytest
import torch
from support import needs_sim, run, write

import memleak
from memleak.agent.diagnosis import tensor_growth


def leaking_step():
    kept = []
    return lambda: kept.append(torch.zeros(3001))


def test_check_finds_a_leak_and_raises_with_the_diagnosis():
    result = memleak.check(leaking_step(), device="cpu", steps=32)
    (finding,) = result.findings
    assert (result.verdict, result.ok, finding.per_step) == ("fail", False, 12004)
    assert str(result).startswith("FAIL") and finding.retainers[0] in str(result)
    assert result.metrics["resident_bytes"] == 37 * 12004
    with pytest.raises(memleak.CheckFailed, match=r"(?s)12,004 B.*torch.zeros\(3001\).*kept \(list"):
        result.raise_for_findings()


def test_a_clean_step_runs_exactly_the_steps_asked_for():
    calls = itertools.count()
    result = memleak.check(lambda: torch.zeros(next(calls) % 3), steps=40, warmup=2)
    result.raise_for_findings()
    assert (result.steps, next(calls)) == (40, 42)


def test_check_takes_a_generator_and_limits():
    result = memleak.check(
        (torch.zeros(1000).sum() for _ in range(50)), device="cpu", limits={"step_peak_bytes": "1 KB"}
    )
    assert [(finding.metric, finding.value, finding.limit) for finding in result.findings] == [
        ("step_peak_bytes", 4004, 1000)
    ]


def test_no_verdict_raises_too():
    with pytest.raises(memleak.CheckFailed, match="at least 32"):
        memleak.check(lambda: None, steps=5).raise_for_findings()


def test_check_tolerates_and_ignores():
    tolerated = memleak.check(leaking_step(), steps=32, tolerate={"tensor": "12 KiB"})
    ignored = memleak.check(leaking_step(), steps=32, ignore=["test_api.py"])
    assert (tolerated.verdict, ignored.verdict) == ("pass", "pass")
    assert "tolerated" in tolerated.notes[0] and "ignored site" in ignored.notes[0]


def generator_workload():
    yield


async def async_step():
    pass


@pytest.mark.parametrize("mistake", [leaking_step, generator_workload, async_step, 42])
def test_a_workload_passed_as_a_step_is_a_type_error(mistake):
    with pytest.raises(TypeError):
        memleak.check(mistake)


@needs_sim
def test_sim_is_refused_unless_the_process_chose_it():
    with pytest.raises(memleak.UsageError, match="--memleak-device sim"):
        memleak.check(lambda: None, device="sim")


def test_an_error_passes_through_and_the_interpreter_is_left_as_it_was():
    def state():
        return (
            list(gc.callbacks),
            gc.isenabled(),
            gc.get_freeze_count() > 2000,
            gc.get_debug(),
            sys.gettrace(),
        )

    before = state()
    with pytest.raises(ZeroDivisionError):
        memleak.check(lambda: 1 / 0)
    log = []
    assert memleak.check(lambda: log.append(bytes(5000)), steps=32).verdict == "fail"
    assert state() == before


def test_the_verdict_stands_when_the_diagnosis_fails(monkeypatch):
    monkeypatch.setattr(tensor_growth, "add_retainers", lambda *args, **kwargs: 1 / 0)
    result = memleak.check(leaking_step(), steps=32)
    assert result.findings[0].per_step == 12004 and "ZeroDivisionError" in result.notes[0]


def test_measurements_are_exact_and_nest():
    with memleak.measure("cpu") as outer:
        torch.zeros(5000)
        with memleak.measure(torch.device("cpu")) as inner:
            kept = torch.zeros(100)
            torch.zeros(1000)
        assert outer.resident_bytes == kept.nbytes
    torch.zeros(10**6)
    assert (outer.peak_bytes, inner.peak_bytes, inner.resident_bytes) == (20000, 4400, 400)


def test_a_full_collection_by_the_user_still_frees_older_garbage():
    with memleak.measure("cpu"):
        cycle = [torch.zeros(1000)]
        cycle.append(cycle)
    with memleak.measure("cpu") as usage:
        del cycle
        gc.collect()
    assert usage.resident_bytes <= -4000


def test_step_and_record_do_nothing_outside_a_run():
    assert (memleak.step(), memleak.record("loss", 1.0)) == (None, None)


def test_no_submodule_shares_a_name_with_the_api():
    assert not {module.name for module in pkgutil.iter_modules(memleak.__path__)} & set(memleak.__all__)


@pytest.mark.parametrize(
    "arguments", [{"expect": ["grwoth"]}, {"steps": 0}, {"limits": {"peak_bytes": "lots"}}]
)
def test_scenario_validates_at_once(arguments):
    with pytest.raises(memleak.UsageError):
        memleak.scenario(**arguments)


@pytest.mark.slow
def test_memleak_finds_no_leak_in_itself(tmp_path):
    write(
        tmp_path / "own.py",
        """
        import gc, memleak, psutil
        from memleak.agent.probes.host import HostProbe

        long = memleak.check(lambda: None, steps=100_000)
        assert (long.verdict, long.steps) == ("pass", 100_000), long

        def levels():
            gc.collect()
            heaps = HostProbe().heaps
            return [heaps["python"](), heaps["native"](), psutil.Process().num_fds()]

        verdicts = set()
        for number in range(1000):
            verdicts.add(memleak.check(lambda: None, steps=32).verdict)
            if number == 100:
                before = levels()
        growth = [(after - level) / 900 for after, level in zip(levels(), before)]
        assert verdicts == {"pass"} and max(growth[:-1]) < 64 and growth[-1] == 0, (verdicts, growth)
        """,
    )
    done = run([sys.executable, "own.py"], cwd=tmp_path)
    assert done.code == 0, done.err


def test_a_nameless_loop_is_found_although_the_workload_runs_the_collector():
    steps = itertools.count()

    def step():
        leaf = torch.ones(100, requires_grad=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch knows of this loop
            leaf.sin().sum().backward(create_graph=True)
        if next(steps) == 44:
            gc.collect()

    (finding,) = memleak.check(step, device="cpu", steps=40).findings
    assert "a cycle through C++" in finding.retainers[0]
