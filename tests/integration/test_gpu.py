"""The CUDA path through the commands: on a real card, or on the emulated one."""

import pickle

import pytest
import torch
from support import WORKLOADS, measured, memleak, only_finding, python, run, write

pytestmark = pytest.mark.cuda
FIVE = [
    "lora-transposed-linear",
    "zero1-checkpoint",
    "clone-before-move",
    "int8-backward",
    "optimizer-reload",
]


@pytest.mark.slow
def test_the_built_ins_are_caught_and_their_fixes_are_clean():
    done = measured("run", *FIVE, "--device", "cuda")
    assert done.code == 0, done.err
    assert {(result["probe"], result["values"]) for result in done.results} == {("cuda", "exact")}


def test_doctor_proves_the_gpu():
    done = memleak("doctor", "--json", "-")
    assert done.code == 0, done.err
    assert (
        next(result for result in done.results if result["name"] == "tensors on cuda:0")["verdict"] == "pass"
    )


def test_a_snapshot_opens_in_torchs_viewer(tmp_path):
    path = tmp_path / "snapshot.pickle"
    measured("run", "kinds.py:exact", "--device", "cuda", "--steps", 40, "--snapshot", path, cwd=WORKLOADS)
    assert "<html" in torch.cuda._memory_viz.trace_plot(pickle.loads(path.read_bytes()))
    assert "kinds.py" in memleak("inspect", path, "--json", "-").result["tables"][0]["rows"][0][0]


def test_caching_switched_off_is_no_pass():
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = measured("run", "kinds.py:logs_three_numbers", "--device", "cuda", cwd=WORKLOADS, env=environment)
    assert done.result["verdict"] == "inconclusive"


def test_the_async_allocator_shows_a_leak():
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    done = measured("run", "kinds.py:exact", "--device", "cuda", cwd=WORKLOADS, env=environment)
    assert 12004 <= only_finding(done.result)["per_step"] <= 12288


def test_an_unused_gpu_is_no_pass_and_a_forked_child_cannot_use_one():
    program = """
        import json, os, torch, memleak
        def check(**options):
            result = memleak.check(lambda: torch.zeros(10), steps=32, **options)
            return result.reason or result.device
        found = [check(device="cuda"), check(), torch.cuda.is_initialized()]
        torch.cuda.init()
        found.append(check(device="cuda"))
        if os.fork() == 0:
            print(json.dumps([*found, check(device="cuda")]), flush=True)
            os._exit(0)
        os.wait()
    """
    before, auto, was_started, unused, forked = python(program)
    assert "never initialised" in before and "never used cuda:0" in unused and "forked child" in forked
    assert (auto, was_started) == ("cpu", False)


def test_a_workspace_that_is_older_than_memleak_is_still_told_apart():
    program = """
        import torch
        kept = torch.ones(2**23, device="cuda")  # the size of a workspace
        matrix = torch.ones(8, 8, device="cuda")
        matrix @ matrix
        import json, memleak
        metrics = memleak.check(lambda: matrix @ matrix, steps=32).metrics
        print(json.dumps([metrics["workspace_bytes"], metrics["peak_bytes"]]))
    """
    workspace, peak = python(program, env={"CUBLAS_WORKSPACE_CONFIG": ":4096:2"})
    assert (workspace, peak) == (8 * 2**20, 256)


def test_a_pluggable_allocator_is_no_pass(tmp_path):
    source = """
        int cudaMalloc(void**, long), cudaFree(void*);
        void* take(long size) { void* block; cudaMalloc(&block, size); return block; }
        void give(void* block) { cudaFree(block); }
    """
    assert (
        run(["cc", "-shared", "-fPIC", write(tmp_path / "own.c", source), "-o", tmp_path / "own.so"]).code
        == 0
    )
    program = """
        import json, sys, torch, memleak
        own = torch.cuda.CUDAPluggableAllocator(sys.argv[1], "take", "give")
        torch.cuda.memory.change_current_allocator(own)
        result = memleak.check(lambda: torch.empty(4, device="cuda"), steps=32)
        print(json.dumps([result.verdict, result.reason]))
    """
    verdict, reason = python(program, tmp_path / "own.so")
    assert verdict == "inconclusive" and "keeps no statistics" in reason


def test_a_diagnosis_does_not_import_torchs_compiler():
    program = """
        import json, sys, torch, memleak
        kept = []
        result = memleak.check(lambda: kept.append(torch.ones(4, device="cuda")), steps=40)
        found = [len(result.findings[0].sites), "torch._inductor" in sys.modules]
        print(json.dumps([*found, torch._inductor.config.__name__]))
    """
    assert python(program) == [1, False, "torch._inductor.config"]


def test_watch_blames_a_late_gpu_peak_on_its_own_line(tmp_path):
    script = """
        import torch
        model = torch.nn.Linear(8, 8).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(60):
            batch = torch.ones(50_000, 8)[:4].cuda()
            if step == 40:
                torch.empty(2**20, device="cuda")
            model(batch).sum().backward()
            optimizer.step()
    """
    path = write(tmp_path / "train.py", script)
    result = memleak("watch", "--limit", "peak_bytes=1MiB", "--json", "-", path).result
    site = only_finding(result)["sites"][0]
    assert (result["device"], site["line"], site["bytes"]) == ("cuda:0", 7, 4 * 2**20)


def test_a_peak_marker_does_not_depend_on_the_tests_before_it(pytester):
    pytester.makepyfile("""
        import pytest, torch

        @pytest.mark.memleak_peak("1 KiB")
        @pytest.mark.parametrize("device", ["cuda", "cpu"])
        def test_large(device):
            torch.empty(4096, device=device)
    """)
    outcome = pytester.runpytest_subprocess()
    outcome.assert_outcomes(failed=2)
    assert outcome.stdout.str().count("at the peak") >= 2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_ranks_get_a_gpu_each(tmp_path):
    workload = """
        import torch, memleak
        import torch.distributed as dist

        def train(device):
            model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.SyncBatchNorm(8))
            model, kept = torch.nn.parallel.DistributedDataParallel(model.to(device)), []
            while True:
                model(torch.randn(4, 8, device=device)).square().sum().backward()
                total = torch.full((1,), dist.get_rank() + 1.0, device=device)
                dist.all_reduce(total)
                memleak.record("total", total.item())
                if dist.get_rank() == 1:
                    kept.append(torch.empty(100, device=device))
                yield
    """
    write(tmp_path / "job.py", workload)
    done = measured("run", "job.py:train", "--device", "cuda", "--ranks", 2, "--steps", 40, cwd=tmp_path)
    healthy, leaking = done.results
    assert (healthy["device"], healthy["verdict"], healthy["metrics"]["total"]) == ("cuda:0", "pass", 3)
    assert (leaking["device"], only_finding(leaking)["per_step"]) == ("cuda:1", 400)
