"""CUDA graphs, `MemPool` and torch.compile."""

import gc
import pickle

import pytest
import torch
from support import memleak as command
from support import only_finding, write

import memleak
from memleak.snapshots.inspection import summarise

pytestmark = pytest.mark.cuda
MIB = 2**20


@pytest.fixture(autouse=True)
def no_pools_left():
    yield
    gc.collect()
    torch.cuda.empty_cache()


def capture(size=16 * MIB):
    """Return a graph whose only tensor is gone by the end of it."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.zeros(size, dtype=torch.uint8, device="cuda")
    return graph


def test_a_graphs_pool_is_reported_and_its_replay_moves_no_counter():
    graph = capture()

    def step():
        graph.replay()
        torch.empty(1, device="cuda")

    result = memleak.check(step, steps=32)
    assert result.verdict == "pass"
    assert (result.metrics["private_pool_bytes"], result.metrics["peak_bytes"]) == (16 * MIB, 4)
    assert any("Replaying a graph moves no counter" in note for note in result.notes)


def test_graphs_that_pile_up_are_not_called_fragmentation():
    kept = []
    (finding,) = memleak.check(lambda: kept.append(capture()), steps=40).findings
    assert (finding.kind, finding.per_step) == ("growth", 16 * MIB) and "private pools" in finding.message
    assert "torch.zeros(size" in finding.sites[0].source and "kept" in finding.retainers[0]


def test_graphs_that_are_dropped_pass():
    assert memleak.check(lambda: capture().replay(), steps=40).verdict == "pass"


def test_a_stream_that_joins_a_capture_allocates_in_its_pool():
    other = torch.cuda.Stream()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            torch.zeros(16 * MIB, dtype=torch.uint8, device="cuda")
        torch.cuda.current_stream().wait_stream(other)
    pools = [s["segment_pool_id"] for s in torch.cuda.memory_snapshot() if s["stream"] == other.cuda_stream]
    assert graph.pool() in pools
    with torch.cuda.stream(other):
        assert not torch.cuda.is_current_stream_capturing()


def test_gaps_in_a_mempool_are_not_fragmentation_in_a_snapshot(tmp_path):
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        torch.empty(512 * MIB, dtype=torch.uint8, device="cuda")
        kept = torch.empty(2 * MIB, dtype=torch.uint8, device="cuda")
    (path := tmp_path / "snapshot.pickle").write_bytes(pickle.dumps(torch.cuda.memory._snapshot()))
    result = summarise(path, None)[0]
    assert result.verdict == "pass" and any("510 MiB is held by private pools" in n for n in result.notes)
    del kept, pool


@pytest.mark.emulator
def test_what_a_graph_writes_is_unknown():
    total = torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total += 1
    result = memleak.check(lambda: (total.zero_(), graph.replay(), bool(total + 1 > 0)), steps=32)
    assert result.values == "unknown-read" and any("a CUDA graph" in note for note in result.notes)


def test_waiting_for_the_card_during_a_capture_fails(tmp_path):
    script = """
        import torch
        total = torch.ones(1, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            total.item()
    """
    done = command("watch", write(tmp_path / "job.py", script))
    assert done.code == 3 and "not permitted when stream is capturing" in done.err


@pytest.mark.slow
def test_reduce_overhead_is_watched_and_its_second_job_compiles_nothing(tmp_path):
    script = """
        import sys, torch
        from torch._dynamo.utils import counters
        model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 8)).cuda()
        compiled, kept = torch.compile(model, mode="reduce-overhead"), []
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(100):
            optimizer.zero_grad()
            output = compiled(torch.randn(32, 64, device="cuda"))
            output.sum().backward()
            optimizer.step()
            if sys.argv[1:]:
                kept.append(output.detach().clone())
        print("misses:", counters["inductor"]["fxgraph_cache_miss"], file=sys.stderr)
    """
    write(tmp_path / "job.py", script)
    healthy = command("watch", "--json", "-", "job.py", cwd=tmp_path).result
    assert healthy["verdict"] == "pass" and healthy["metrics"]["private_pool_bytes"], healthy["reason"]
    done = command("watch", "--json", "-", "job.py", "leak", cwd=tmp_path)
    finding = only_finding(done.result)
    assert (finding["per_step"], finding["sites"][0]["line"]) == (32 * 8 * 4, 12)
    assert "misses: 0" in done.err
