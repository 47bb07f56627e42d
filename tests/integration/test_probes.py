"""The counting allocator, its fallback and the sim device, each in a fresh process."""

import subprocess
import sys

import pytest
from support import WORKLOADS, measured, memleak, needs_sim, only_finding, python, run, write

PROBE_NAME = "from memleak.agent.probes import registry; print(registry.cpu_probe().name)"
NO_COMPILER = {"CXX": "no-such-compiler"}


def passes(tmp_path, script, **options):
    done = run([sys.executable, write(tmp_path / "script.py", script)], **options)
    assert done.code == 0, done.err


@pytest.mark.slow
def test_the_allocator_counts_across_threads_and_forks(tmp_path):
    passes(
        tmp_path,
        """
        import os, signal, threading, torch, memleak
        from memleak.agent.probes import registry

        torch.set_num_threads(1)
        stop, kept = threading.Event(), []
        def churn():
            while not stop.is_set():
                torch.empty(100)
            kept.append(torch.empty(250))

        with memleak.measure("cpu") as usage:
            registry.cpu_probe().start_tracing()
            threads = [threading.Thread(target=churn) for _ in range(3)]
            for thread in threads:
                thread.start()
            for _ in range(150):
                if not (child := os.fork()):
                    signal.alarm(20)
                    torch.empty(10)
                    os._exit(0)
                assert os.waitpid(child, 0)[1] == 0
            stop.set()
            for thread in threads:
                thread.join()
        assert (usage.probe, usage.resident_bytes) == ("counting-allocator", 3000), usage
        """,
    )


def test_the_allocator_counts_bare_storages_and_what_is_built_on_them(tmp_path):
    passes(
        tmp_path,
        """
        import copy, pickle, torch, memleak

        tensor = torch.zeros(1000)
        for name, make in {
            "bare": lambda: torch.UntypedStorage(4000),
            "from a buffer": lambda: torch.UntypedStorage.from_buffer(bytes(4000), dtype=torch.uint8),
            "deepcopy": lambda: copy.deepcopy(tensor),
            "pickle": lambda: pickle.loads(pickle.dumps(tensor)),
        }.items():
            with memleak.measure("cpu") as usage:
                make()
                kept = make()
            assert usage.resident_bytes == 4000, (name, usage)
            assert 4000 <= usage.peak_bytes <= 4004, (name, usage)  # deepcopy makes a scalar on the way
            del kept
        """,
    )


@pytest.mark.parametrize("has_compiler", [True, False])
def test_tensors_older_than_the_probe_cause_no_false_growth(tmp_path, has_compiler):
    passes(
        tmp_path,
        """
        import torch, memleak

        weight = torch.ones(100, requires_grad=True)
        queue = [weight.exp().sum() for _ in range(5000)]  # only autograd holds the results of exp
        table = torch.zeros(100)
        def step():
            queue.append(weight.exp().sum())
            del queue[0]
        result = memleak.check(step, device="cpu", steps=64)
        assert (result.verdict, result.metrics["resident_bytes"]) == ("pass", 0), result
        with memleak.measure("cpu") as usage:
            table.resize_(300)
        assert usage.resident_bytes == 800, usage
        """,
        env={} if has_compiler else NO_COMPILER | {"MEMLEAK_CACHE_DIR": str(tmp_path)},
    )


def test_without_a_compiler_the_python_probe_takes_over_and_says_so(tmp_path):
    environment = NO_COMPILER | {"MEMLEAK_CACHE_DIR": str(tmp_path)}
    result = measured("run", "kinds.py:exact", "--steps", 32, cwd=WORKLOADS, env=environment).result
    finding = only_finding(result)
    assert (result["probe"], finding["per_step"], result["metrics"]["step_peak_bytes"]) == (
        "python",
        12004,
        20000,
    )
    assert "torch.ones(3001" in finding["sites"][0]["source"]
    assert "no C++ compiler was found" in result["notes"][0]


@pytest.mark.slow
def test_eight_processes_build_one_library_and_a_corrupt_one_is_rebuilt(tmp_path, monkeypatch):
    cache, log = tmp_path / "cache", tmp_path / "builds"
    compiler = write(tmp_path / "compiler", f'#!/bin/sh\necho >> {log}\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("MEMLEAK_CACHE_DIR", str(cache))
    monkeypatch.setenv("CXX", str(compiler))
    builders = [
        subprocess.Popen([sys.executable, "-c", PROBE_NAME], stdout=subprocess.PIPE) for _ in range(8)
    ]
    assert [builder.communicate()[0] for builder in builders] == [b"counting-allocator\n"] * 8
    assert log.read_text() == "\n"
    (library,) = cache.glob("*.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert run([sys.executable, "-c", PROBE_NAME]).out == "counting-allocator\n"
    assert log.read_text() == "\n\n"


def test_the_counting_allocator_steps_aside_when_it_misses_its_trial():
    program = """
        import json, numpy, torch
        own = torch.empty
        torch.empty = lambda size, **_: torch.from_numpy(numpy.empty(size, "uint8"))  # past the allocator
        import memleak
        with memleak.measure("cpu"):
            torch.empty = own
        kept = []
        result = memleak.check(lambda: kept.append(torch.ones(10)), device="cpu", steps=40)
        print(json.dumps([result.probe, result.findings[0].per_step, result.notes[0]]))
    """
    probe, rate, note = python(program)
    assert (probe, rate) == ("python", 40) and "miscounted a test tensor" in note


def test_a_cache_that_cannot_be_written_costs_only_a_build(tmp_path):
    blocked = write(tmp_path / "file", "") / "cache"  # root could write to a read-only folder
    assert (
        run([sys.executable, "-c", PROBE_NAME], env={"MEMLEAK_CACHE_DIR": str(blocked)}).out
        == "counting-allocator\n"
    )


@needs_sim
def test_sim_computes_what_the_cpu_does(tmp_path):
    passes(
        tmp_path,
        """
        import copy, io, pytest, torch, memleak
        from torch import nn
        from memleak.agent.probes import sim

        sim.register()
        reference = nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2),
            nn.Linear(9, 8), nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), nn.Flatten(),
        )
        model = copy.deepcopy(reference).to("sim")
        inputs, labels = torch.randn(3, 1, 8, 8), torch.tensor([0, 5, 9])
        for network, device in ((reference, "cpu"), (model, "sim")):
            optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
            for _ in range(3):
                optimizer.zero_grad()
                scores = network(inputs.pin_memory().to(device))
                nn.functional.cross_entropy(scores, labels.to(device)).backward()
                optimizer.step()
        saved = io.BytesIO()
        torch.save(copy.deepcopy(model).state_dict(), saved)
        loaded = torch.load(io.BytesIO(saved.getvalue()))
        assert {tensor.device.type for tensor in loaded.values()} == {"sim"}
        on_host = {key: value.cpu() for key, value in loaded.items()}
        torch.testing.assert_close(on_host, dict(reference.state_dict()), atol=1e-4, rtol=1e-4)

        with memleak.measure("cpu") as host, memleak.measure("sim") as device:
            storage = torch.UntypedStorage(100, device="sim")
            moved = torch.zeros(50).to("sim")
        assert (host.resident_bytes, device.resident_bytes) == (0, 300)
        with pytest.raises(RuntimeError, match="same device"):
            moved + torch.zeros(50)
        """,
    )


def test_doctor_proves_the_probes():
    done = memleak("doctor", "--json", "-")
    verdicts = {result["name"]: result["verdict"] for result in done.results}
    assert done.code == 0
    assert {
        verdicts[name]
        for name in ("tensors on cpu", "Python objects", "descriptors", "threads", "child processes")
    } == {"pass"}
    assert done.results[0]["metrics"]["peak_bytes"] == 1_200_004


def test_doctor_notices_a_probe_that_sees_nothing(monkeypatch):
    from memleak import doctor
    from memleak.agent.probes import base, registry

    monkeypatch.setattr(registry.cpu_probe(), "_take_reading", lambda reset_peak: base.Reading(0, 0, 0))
    result = next(doctor.examine_machine())
    assert not result.ok and "read as 0 B" in result.reason


def test_the_holes_beside_many_small_tensors_are_filled_only_while_they_are_measured(tmp_path):
    script = """
        import torch, memleak
        from memleak.agent.probes.heap import count_holes
        data, during = [torch.zeros(1) for _ in range(60_000)], [0]
        before = count_holes()
        memleak.check(lambda: during.__setitem__(0, count_holes()), steps=32).raise_for_findings()
        assert 2 * during[0] < min(before, count_holes()), (before, during, count_holes())
    """
    passes(tmp_path, script)
