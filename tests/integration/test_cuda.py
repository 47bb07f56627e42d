"""The CUDA path in this process, on torch's own allocator: on a real card, or on the emulated one."""

import ctypes
import itertools
import os
import pickle
from types import SimpleNamespace

import pynvml
import pytest
import torch

import memleak
from memleak.agent.probes import cuda, registry
from memleak.agent.session import Session
from memleak.agent.steps.stepping import run_steps
from memleak.capture.records import Plan, Role
from memleak.emulator.launch import current_emulation
from memleak.settings import Settings
from memleak.snapshots.inspection import summarise

pytestmark = pytest.mark.cuda
MIB = 2**20


@pytest.fixture(autouse=True)
def empty_cache():
    registry.cpu_probe()
    torch.cuda.init()
    torch.cuda.empty_cache()


def allocate(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def check(step, **options):
    return memleak.check(step, **{"device": "cuda", "steps": 64} | options)


def leak(size, device="cuda"):
    kept = []
    return lambda: kept.append(torch.empty(size, dtype=torch.uint8, device=device))


def is_recording():
    before = len(torch.cuda.memory._snapshot()["device_traces"][0])
    allocate(8)
    return len(torch.cuda.memory._snapshot()["device_traces"][0]) > before


def test_a_leak_has_exact_bytes_with_the_rounding_shown_and_its_line():
    step, before = leak(12004), torch.cuda.memory_allocated()
    result = check(step, device="auto")
    (finding,) = result.findings
    assert (result.device, result.probe, finding.device, finding.per_step) == (
        "cuda:0",
        "cuda",
        "cuda:0",
        12004,
    )
    assert "rounding that is 12 KiB per step" in finding.message
    assert "kept.append(torch.empty" in finding.sites[0].source
    assert finding.steps_until_full == pytest.approx(torch.cuda.mem_get_info()[0] / 12288, rel=0.01)
    assert result.metrics["resident_bytes"] == 69 * 12004
    assert result.metrics["allocated_bytes"] - before == 69 * 12288
    assert result.emulated == bool(current_emulation()) and result.gpu
    assert not is_recording()


def test_a_pass_records_no_history_and_reads_the_statistics_rarely(monkeypatch):
    read, reads = torch.cuda.memory_stats_as_nested_dict, itertools.count()
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda *a: (next(reads), read(*a))[1])
    monkeypatch.setattr(torch.cuda.memory, "_record_memory_history", pytest.fail)
    assert check(lambda: allocate(8), steps=4000).verdict == "pass"
    assert next(reads) < 1000


@pytest.mark.xfail(torch.__version__ < "2.7", reason="its cuBLASLt code has no symbol to be told by")
def test_workspaces_are_reported_apart_from_tensors_of_the_same_size():
    layer, batch = torch.nn.Linear(64, 64).cuda(), torch.ones(8, 64, device="cuda")
    torch._C._cuda_clearCublasWorkspaces()
    with torch.no_grad():
        result = check(lambda: layer(batch) @ layer.weight, warmup=0, limits={"peak_bytes": 1})
    workspace = result.metrics["workspace_bytes"]
    assert (result.metrics["peak_bytes"], result.metrics["resident_bytes"]) == (2 * batch.nbytes, 0)
    assert result.metrics["reserved_bytes"] > workspace >= 8 * MIB
    assert sum(site.bytes for site in result.findings[0].sites) == 2 * batch.nbytes
    for size in (MIB, 8_519_680, 32 * MIB):
        with memleak.measure("cuda") as usage:
            allocate(size)
        assert usage.peak_bytes == size


def test_a_freed_block_that_another_stream_still_uses_is_not_alive():
    with memleak.measure("cuda") as usage:
        allocate(MIB).record_stream(torch.cuda.Stream())
        waiting = torch.cuda.memory_stats()["active_bytes.all.current"] - torch.cuda.memory_allocated()
    assert (waiting, usage.peak_bytes, usage.resident_bytes) == (MIB, MIB, 0)


def test_every_device_in_use_is_judged():
    if (count := torch.cuda.device_count()) < 2:
        pytest.skip("needs two GPUs")
    second = leak(512, "cuda:1")
    result = check(lambda: (allocate(8), second()), device="cuda:0")
    assert (result.device, [finding.device for finding in result.findings]) == ("cuda:0", ["cuda:1"])
    assert [finding.device for finding in check(second, device="cpu").findings] == ["cuda:1"]
    with memleak.measure() as usage:
        allocate(100, "cuda:1")
    assert (usage.device, usage.peak_bytes) == ("cuda:1", 100)
    with pytest.raises(memleak.UsageError, match=f"the last GPU is cuda:{count - 1}"):
        check(second, device=f"cuda:{count}")


def test_auto_judges_cpu_work_on_the_cpu_whatever_ran_before():
    older = [allocate(MIB)]

    def step():
        older.clear()  # freeing is no use of the GPU
        torch.zeros(1000)

    result = check(step, device="auto", limits={"peak_bytes": 100})
    (finding,) = result.findings
    assert (result.device, finding.value, finding.sites[0].source) == ("cpu", 4000, "torch.zeros(1000)")
    with memleak.measure() as usage:
        torch.zeros(1000)
    assert (usage.device, usage.peak_bytes) == ("cpu", 4000)


def test_caching_that_is_switched_off_for_a_while_is_no_pass():
    steps = itertools.count()

    def step():
        torch.cuda.memory.caching_allocator_enable(next(steps) != 30)
        allocate(8)

    result = check(step, device="auto")
    assert result.verdict == "inconclusive" and "switched off" in result.reason
    assert check(step).verdict == "pass"
    try:
        with pytest.raises(memleak.CheckFailed, match="switched off"), memleak.measure():
            torch.cuda.memory.caching_allocator_enable(False)
    finally:
        torch.cuda.memory.caching_allocator_enable(True)


def test_cache_that_is_never_used_again_is_fragmentation():
    def step():
        with torch.cuda.stream(streams.pop()):  # a stream never reuses another's cache
            allocate(16 * MIB)

    streams = [torch.cuda.Stream(priority=priority) for priority in (0, -1, -2) for _ in range(32)]
    result = check(step)
    assert [(finding.kind, finding.per_step) for finding in result.findings] == [("fragmentation", 16 * MIB)]


def test_repeated_retries_are_fragmentation():
    def step():
        for stream in streams:  # neither can use the other's block, and both do not fit
            with torch.cuda.stream(stream):
                allocate(64 * MIB)

    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    room = torch.cuda.memory_reserved() + 100 * MIB
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        (finding,) = check(step).findings
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert finding.kind == "fragmentation" and "retry" in finding.message


def test_cache_that_a_larger_batch_once_needed_is_not_fragmentation():
    sizes = itertools.cycle([12 * MIB, 40 * MIB, 90 * MIB, 20 * MIB])
    assert check(lambda: allocate(next(sizes))).verdict == "pass"


@pytest.mark.skipif(not hasattr(torch.cuda, "host_memory_stats"), reason="this torch does not report it")
@pytest.mark.parametrize("floats", [512, 4096], ids=["under a page", "pages"])
def test_pinned_memory_is_one_finding_when_kept_and_none_when_freed(floats):
    def pinned():
        return torch.ones(floats, pin_memory=True), allocate(8)

    assert check(pinned).verdict == "pass"
    kept = []
    (finding,) = check(lambda: kept.append(pinned()[0])).findings
    assert "Pinned" in finding.message and finding.per_step == pytest.approx(4 * floats, abs=1)


@pytest.mark.parametrize(
    ("listed", "verdict", "is_noted"),
    [
        (lambda used: [(os.getpid(), used)], "fail", False),
        (lambda used: [(os.getpid(), None)], "pass", True),
        (lambda used: [(2**22 + 7, used)], "pass", True),
        (lambda used: [(os.getpid(), used), (2**22 + 7, MIB)], "pass", True),
    ],
    ids=["ours", "no figure", "host PIDs", "our PID among host PIDs"],
)
def test_nvml_fails_a_run_only_when_the_memory_is_surely_ours(monkeypatch, listed, verdict, is_noted):
    def processes(handle):
        used = pynvml.nvmlDeviceGetMemoryInfo(handle).used
        return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in listed(used)]

    def step():
        allocate(8)
        assert driver.cuMemAlloc_v2(ctypes.byref(outside, 8 * next(taken)), ctypes.c_size_t(2 * MIB)) == 0

    monkeypatch.setattr("memleak.agent.probes.nvml._sees_host_pids", lambda: False)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", processes)
    driver, outside, taken = ctypes.CDLL("libcuda.so.1"), (ctypes.c_uint64 * 256)(), itertools.count()
    result = check(step)
    for address in filter(None, outside):
        driver.cuMemFree_v2(ctypes.c_uint64(address))
    assert (result.verdict, any("does not report which process" in note for note in result.notes)) == (
        verdict,
        is_noted,
    )
    expected = [("native", "cuda:0", 2 * MIB)] * (verdict == "fail")
    assert [(f.resource, f.device, f.per_step) for f in result.findings] == expected


def test_the_users_own_recording_is_left_alone():
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=123_456)
    try:
        allocate(777)
        assert check(leak(512), limits={"peak_bytes": 1}).findings[0].sites
        assert is_recording() and torch.cuda.memory._snapshot()["device_traces"][0][1]["size"] == 777
    finally:
        torch.cuda.memory._record_memory_history(None)


def test_blocks_from_the_backward_thread_point_at_the_backward_call():
    weight, kept = torch.ones(1024, device="cuda", requires_grad=True), []

    def step():
        weight.square().sum().backward()
        kept.append(weight.grad)
        weight.grad = None

    site = check(step).findings[0].sites[0]
    assert (site.source, site.via) == ("weight.square().sum().backward()", "the backward pass")


def test_a_limit_names_the_lines_at_a_peak_however_late_it_comes():
    steps, small, _older = itertools.count(), [], torch.empty(2**22, device="cuda")

    def step():
        if next(steps) == 50:
            torch.empty(9000, dtype=torch.uint8, device="cuda")
        small[:] = [torch.empty(1000, dtype=torch.uint8, device="cuda")]

    result = check(step, limits={"peak_bytes": 5000})
    (finding,) = result.findings
    assert [(site.source[:17], site.bytes) for site in finding.sites] == [
        ("torch.empty(9000,", 9000),
        ("small[:] = [torch", 1000),
    ]
    native = next(series for series in result.series if series.name == "native")
    # Tracing the peak does not hide the heap.
    assert native.steps[-1] == 64 and max(b - a for a, b in itertools.pairwise(native.steps)) <= 16


def test_watching_leaves_the_peak_counters_and_a_finding_saves_a_snapshot(tmp_path):
    allocate(64 * MIB)
    peak, path = torch.cuda.max_memory_allocated(), tmp_path / "s.pickle"
    plan = Plan("script", Settings(steps=64), role=Role.SCRIPT, snapshot=path)
    with Session.unsupervised(plan, "cpu") as session:
        run_steps(session, leak(4096))
        result = session.result()
    assert (result.device, torch.cuda.max_memory_allocated()) == ("cuda:0", peak)
    assert result.metrics["step_peak_bytes"] == 4096
    assert {"segments", "device_traces"} <= set(pickle.loads(path.read_bytes()))
    assert any("test_cuda.py" in row[0] for row in summarise(path, None)[0].tables[0].rows)


def test_without_a_compiler_the_statistics_are_read_and_the_result_says_so(monkeypatch):
    monkeypatch.setattr(cuda, "_events", None)
    monkeypatch.setattr(cuda, "_why_no_events", "no C++ compiler was found")
    monkeypatch.setitem(registry._probes, "cuda:0", cuda.CudaProbe(0))
    result = check(leak(12004))
    assert result.findings[0].per_step == 12004 and "workspace_bytes" not in result.metrics
    assert any("Only the statistics of cuda:0" in note for note in result.notes)
