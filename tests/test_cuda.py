"""The CUDA path on a stand-in, and its contract with the installed torch. No GPU is involved."""

import ast
import inspect
import itertools
import os
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
from fake_gpu import MIB, STATS, FakeGpu
from support import ROOT

import memleak
from memleak.runner.driving import drive
from memleak.runner.session import Plan, Session
from memleak.settings import Settings
from memleak.snapshots.summary import summarise

TORCH = Path(torch.__file__).parent
# The stand-in keeps its books in Python, on the heap of the process under test.
OWN_BOOKS = {"python": "64 KiB"}


@pytest.fixture
def gpu(monkeypatch):
    return FakeGpu(monkeypatch)


def check(step, **options):
    return memleak.check(step, **{"device": "cuda", "steps": 64, "tolerate": OWN_BOOKS} | options)


def leak(gpu, size, device=0):
    kept = []
    return lambda: kept.append(gpu.allocate(size, device))


def test_a_leak_has_exact_bytes_with_the_rounding_shown_and_its_line(gpu):
    result = check(leak(gpu, 12004), device="auto")
    (finding,) = result.findings
    assert (result.device, result.probe, finding.device, finding.per_step) == (
        "cuda:0",
        "cuda",
        "cuda:0",
        12004,
    )
    assert "rounding that is 12 KiB per step" in finding.message
    assert "kept.append(gpu.allocate" in finding.sites[0].source
    assert finding.steps_until_full == (8192 * MIB - 500 * MIB - 69 * 12288) // 12288
    assert (result.metrics["resident_bytes"], result.metrics["allocated_bytes"]) == (69 * 12004, 69 * 12288)
    assert gpu.history is None


def test_a_workspace_that_comes_once_is_no_leak_and_a_pass_records_no_history(gpu):
    workspaces, steps = [], itertools.count()

    def step():
        if next(steps) in (0, 2):
            workspaces.append(gpu.allocate(8_519_680))
        gpu.allocate(1000)

    result = check(step)
    assert (result.verdict, result.metrics["step_peak_bytes"], gpu.history_calls) == ("pass", 1000, 0)


def test_a_step_costs_one_read_of_the_statistics(gpu):
    def reads_for(steps):
        before = gpu.reads
        check(lambda: gpu.allocate(8), steps=steps)
        return gpu.reads - before

    assert reads_for(8000) - reads_for(4000) < 1.15 * 4000


def test_every_device_in_use_is_judged(gpu):
    second = leak(gpu, 512, device=1)
    result = check(lambda: (gpu.allocate(8), second()), device="cuda:0")
    assert (result.device, [finding.device for finding in result.findings]) == ("cuda:0", ["cuda:1"])
    assert [finding.device for finding in check(second, device="cpu").findings] == ["cuda:1"]
    with pytest.raises(memleak.UsageError, match="the last GPU is cuda:1"):
        check(second, device="cuda:2")


@pytest.mark.parametrize(
    ("mode", "reason"),
    [
        ({"is_caching": False}, "switched off"),
        ({"is_pluggable": True}, "keeps no statistics"),
        ({"is_bad_fork": True}, "forked child"),
    ],
)
def test_a_counter_that_is_not_measuring_is_no_pass(gpu, mode, reason):
    vars(gpu).update(mode)
    result = check(leak(gpu, 4096))
    assert result.verdict == "inconclusive" and reason in result.reason
    with pytest.raises(memleak.CheckFailed, match=reason), memleak.measure("cuda"):
        gpu.allocate(4096)


def test_caching_switched_off_by_the_environment_is_no_pass_under_auto(gpu, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    assert check(lambda: gpu.allocate(8), device="auto").verdict == "inconclusive"


def test_an_unused_gpu_is_no_pass_but_auto_falls_back_to_the_cpu(gpu):
    assert "never initialised" in check(lambda: None).reason
    result = check(lambda: torch.zeros(10), device="auto")
    assert (result.verdict, result.device, result.metrics["peak_bytes"], gpu.is_initialised) == (
        "pass",
        "cpu",
        40,
        False,
    )
    torch.cuda.init()
    assert "never used cuda:0" in check(lambda: None).reason


def test_the_async_allocator_is_measured_as_far_as_it_can_be(gpu):
    gpu.backend = "cudaMallocAsync"
    result = check(leak(gpu, 12004))
    assert (result.findings[0].per_step, result.findings[0].sites) == (12288, [])
    assert any("cudaMallocAsync" in note for note in result.notes)
    assert "inactive_split_bytes" not in result.metrics


@pytest.mark.parametrize("counter", ["reserved_bytes", "inactive_split_bytes"])
def test_rising_gaps_are_fragmentation(gpu, counter):
    result = check(lambda: (gpu.allocate(8), gpu.change(0, counter, 2 * MIB)))
    assert [(finding.kind, finding.per_step) for finding in result.findings] == [("fragmentation", 2 * MIB)]


def test_repeated_retries_are_fragmentation(gpu):
    def step():
        gpu.allocate(8)
        gpu.retries += 1

    assert [finding.kind for finding in check(step).findings] == ["fragmentation"]


def test_cache_from_ever_larger_batches_is_not_fragmentation(gpu):
    sizes = itertools.count(MIB, 2 * MIB + 512)
    assert check(lambda: gpu.allocate(next(sizes))).verdict == "pass"


@pytest.mark.skipif(not hasattr(torch.cuda, "host_memory_stats"), reason="this torch does not report it")
def test_pinned_memory_is_judged(gpu):
    def step():
        gpu.allocate(8)
        gpu.pinned += 4096

    (finding,) = check(step).findings
    assert (finding.resource, finding.per_step) == ("tensor", 4096) and "Pinned" in finding.message


@pytest.mark.parametrize(
    ("listed", "verdict", "is_noted"),
    [
        (lambda gpu: [(os.getpid(), gpu.used_by_driver())], "fail", False),
        (lambda gpu: [(os.getpid(), None)], "pass", True),
        (lambda gpu: [(2**22 + 7, gpu.used_by_driver())], "pass", True),
        (lambda gpu: [(os.getpid(), gpu.used_by_driver()), (2**22 + 7, MIB)], "pass", True),
        (None, "pass", False),
    ],
    ids=["ours", "no figure", "host PIDs", "our PID among host PIDs", "no driver"],
)
def test_nvml_fails_a_run_only_when_the_memory_is_surely_ours(gpu, monkeypatch, listed, verdict, is_noted):
    monkeypatch.setattr("memleak.probes.nvml._sees_host_pids", lambda: False)
    gpu.processes = listed and (lambda: listed(gpu))

    def step():
        gpu.allocate(8)
        gpu.outside += 2 * MIB

    result = check(step)
    assert (result.verdict, any("cannot tell whose" in note for note in result.notes)) == (verdict, is_noted)
    assert [(f.resource, f.device, f.per_step) for f in result.findings] == [
        ("native", "cuda:0", 2 * MIB)
    ] * (verdict == "fail")


def test_the_users_own_recording_is_left_alone(gpu):
    gpu.allocate(8)
    torch.cuda.memory._record_memory_history(max_entries=123_456)
    assert check(leak(gpu, 512)).findings[0].sites
    assert (gpu.history["max_entries"], gpu.history_calls) == (123_456, 1)


def test_blocks_from_the_backward_thread_point_at_the_backward_call(gpu):
    call = [(str(TORCH / "autograd" / "__init__.py"), 220, "_make_grads"), ("train.py", 40, "train")]
    kept = []

    def step():
        gpu.allocate(4, frames=call)
        kept.append(gpu.allocate(4096, frames=[]))

    site = check(step).findings[0].sites[0]
    assert (site.file, site.line, site.via) == ("train.py", 40, "the backward pass")


def test_a_limit_names_the_lines_at_the_peak(gpu):
    def step():
        small = gpu.allocate(1000)
        gpu.allocate(9000)
        return small

    (finding,) = check(step, limits={"peak_bytes": 5000}).findings
    assert [(site.source, site.bytes) for site in finding.sites] == [
        ("gpu.allocate(9000)", 9000),
        ("small = gpu.allocate(1000)", 1000),
    ]


def test_watching_leaves_the_peak_counters_and_a_finding_saves_a_snapshot(gpu, tmp_path):
    gpu.allocate(64 * MIB)
    settings = Settings().updated(steps=64, tolerate=OWN_BOOKS)
    with Session(
        Plan("script", settings, "cpu", is_watching=True, snapshot=tmp_path / "s.pickle")
    ) as session:
        result = drive(session, leak(gpu, 4096))
    assert (result.device, gpu.resets, torch.cuda.max_memory_allocated(0)) == ("cuda:0", 0, 64 * MIB)
    assert "step_peak_bytes" not in result.metrics
    assert set(pickle.loads((tmp_path / "s.pickle").read_bytes())) == {"segments", "device_traces"}
    assert "test_cuda.py" in summarise(tmp_path / "s.pickle", None)[0].tables[0].rows[0][0]


def test_every_torch_cuda_call_fits_the_installed_torch():
    calls = 0
    for path in (ROOT / "memleak").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and re.fullmatch(
                r"torch\.cuda[.\w]+", name := ast.unparse(node.func)
            ):
                function = eval(name)
                if name.endswith("_record_memory_history"):  # it hands its arguments on
                    function = torch.cuda.memory._record_memory_history_impl
                inspect.signature(function).bind(*node.args, **{k.arg: k.value for k in node.keywords})
                calls += 1
    assert calls >= 20


def test_the_private_bindings_and_the_keys_are_those_of_the_installed_torch():
    source = (ROOT / "memleak" / "probes" / "cuda.py").read_text()
    stubs = (TORCH / "_C" / "__init__.pyi").read_text()
    required = set(re.findall(r"_C\.(_cuda_\w+)", source)) - set(re.findall(r'attr\(_C, "(\w+)"', source))
    detected = set(re.findall(r'attr\(_C, "(\w+)"', source)) if torch.__version__ >= "2.13" else set()
    # The stubs leave out some bindings, which the compiler's list of them has.
    listed = (TORCH / "_dynamo" / "trace_rules.py").read_text()
    assert required
    for name in required | detected:
        assert f"def {name}(" in stubs or f'"torch._C.{name}"' in listed, name
    headers = (root / "include/c10/core/CachingDeviceAllocator.h" for root in (TORCH, Path(sys.prefix)))
    header = next(path for path in headers if path.exists()).read_text()
    assert set(re.findall(r"StatArray (\w+);", header)) == set(STATS.split())
    assert set(re.findall(r'_current\([^,]+, "(\w+)"', source)) <= set(STATS.split())
    assert all(f"int64_t {name} " in header for name in re.findall(r'stats\["(num_\w+)"\]', source))
