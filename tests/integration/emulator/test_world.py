"""`--world-size`: one rank of a large job, with no peers."""

import json
import sys

import pytest
from support import memleak, needs_emulator, only_finding, run, write

from memleak import UsageError
from memleak.emulator.choice import chosen_emulation
from memleak.emulator.launch import World
from memleak.settings import Settings

COLLECTIVES = """
    import json, os, sys, torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from memleak.emulator.notes import Omission, read_omissions

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device if sys.argv[1] == "bound" else None)
    rank, size, seen = dist.get_rank(), dist.get_world_size(), {}

    def reads():
        return sum(count for (kind, _), count in read_omissions().items() if kind == Omission.QUIET_READ)

    def look(name, call, length=1):
        tensor = torch.full([length], 3, device=device)
        call(tensor)
        before = reads()
        seen[name] = [tensor[-1].item(), "unknown" if reads() > before else "known"]

    def refusal(call):
        try:
            call()
        except RuntimeError as error:
            return str(error).splitlines()[0]

    five, mesh = torch.tensor([5], device=device), init_device_mesh("cuda", (size // 4, 4, 1))
    look("sum", dist.all_reduce)
    look("sum in a row", lambda out: dist.all_reduce(out, group=mesh.get_group(1)))
    look("sum of one", lambda out: dist.all_reduce(out, group=mesh.get_group(2)))
    look("gather", lambda out: dist.all_gather_into_tensor(out, five), size)
    look("gather in a row", lambda out: dist.all_gather_into_tensor(out, five, mesh.get_group(1)), 4)
    look("scatter", lambda out: dist.reduce_scatter_tensor(out, five.repeat(size)))
    look("to all", lambda out: dist.all_to_all_single(out, five.repeat(size)), size)
    look("from here", lambda out: dist.broadcast(out, rank))
    look("from there", lambda out: dist.broadcast(out, 0))
    look("send", lambda out: dist.send(out, 0))
    look("receive", lambda out: dist.recv(out, 0))
    dist.barrier()
    dist.all_gather_object(objects := [None] * size, {"loss": 1})
    gloo = dist.new_group(backend="gloo")
    print(json.dumps({
        "place": [rank, size, device.index, torch.cuda.device_count(), type(dist.group.WORLD._get_backend(device)).__name__],
        "seen": seen,
        "object": objects[0],
        "refused": [refusal(lambda: dist.broadcast_object_list([None])), refusal(lambda: dist.barrier(gloo))],
    }))
"""  # noqa: E501
SHARDED = """
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    def train(device, batch=4, keeps=False):
        model = fully_shard(torch.nn.Linear(256, 256, bias=False, device=device))
        optimizer, kept = torch.optim.SGD(model.parameters()), []
        while True:
            output = model(torch.ones(batch, 256, device=device))
            output.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            kept += [output.detach()] * keeps
            del output
            yield

    if __name__ == "__main__":
        dist.init_process_group("nccl")
        for _ in zip(range(48), train("cuda", keeps=True)):
            pass
"""


def test_the_environment_is_that_of_torchrun_on_nodes_of_so_many_cards():
    found = World(20, 11).environment(per_node=8)
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
    assert [int(found[name]) for name in names] == [11, 20, 3, 8, 1, 3]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"world_size": 8}, "--world-size belongs to the emulated GPU"),
        ({"gpu": "t4", "world_size": 0}, "Bad world-size"),
        ({"gpu": "t4", "rank": 1}, "give that too"),
        ({"gpu": "t4", "world_size": 8, "rank": 8}, "ranks are 0 to 7"),
        ({"gpu": "t4", "world_size": 8, "ranks": 2}, "cannot be used with --ranks"),
        ({"gpu": "t4", "world_size": 8, "device": "cpu"}, "cannot be used with --device cpu"),
    ],
)
def test_what_contradicts_a_world_is_refused(flags, cause):
    with pytest.raises(UsageError, match=cause):
        chosen_emulation(Settings(), flags)


def test_ranks_that_run_win_over_a_configured_world(monkeypatch):
    configured = Settings().updated(gpu="t4", world_size=8, rank=3)
    assert chosen_emulation(configured, {}).world == World(8, 3)
    assert chosen_emulation(configured, {"ranks": 2}).world is None
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.setenv(name, "1")
    with pytest.raises(UsageError, match="torchrun"):
        chosen_emulation(configured, {"world_size": 8})


@needs_emulator
@pytest.mark.parametrize("binding", ["bound", pytest.param("lazy", marks=pytest.mark.slow)])
def test_what_depends_on_a_peer_is_unknown_and_nothing_waits(tmp_path, binding):
    script = write(tmp_path / "job.py", COLLECTIVES)
    world = ["--gpu", "h100", "--gpus", 8, "--world-size", 1024, "--rank", 517]
    done = memleak("emulate", *world, sys.executable, script, binding, timeout=120)
    assert done.code == 0, done.err
    found = json.loads(done.out)
    assert found["place"] == [517, 1024, 5, 8, "ProcessGroupNCCL"]
    assert found["seen"] == {
        "sum": [3 * 1024, "unknown"],
        "sum in a row": [3 * 4, "unknown"],
        "sum of one": [3, "known"],
        "gather": [5, "unknown"],
        "gather in a row": [5, "unknown"],
        "scatter": [5 * 1024, "unknown"],
        "to all": [5, "unknown"],
        "from here": [3, "known"],
        "from there": [3, "unknown"],
        "send": [3, "known"],
        "receive": [0, "unknown"],
    }
    assert found["object"] == {"loss": 1}
    assert "broadcast_object_list from another rank cannot work" in found["refused"][0]
    assert "a gloo collective cannot work" in found["refused"][1]


@needs_emulator
@pytest.mark.slow
def test_watch_finds_a_leak_and_the_shard_of_one_rank(tmp_path):
    write(tmp_path / "job.py", SHARDED)
    options = ["--gpu", "t4", "--world-size", 64, "--rank", 3, "--breakdown", "--json", "-"]
    result = memleak("watch", *options, "job.py", cwd=tmp_path).result
    finding = only_finding(result)
    assert (result["rank"], result["device"], result["values"]) == (3, "cuda:0", "partial")
    assert (finding["per_step"], finding["sites"][0]["line"]) == (4 * 256 * 4, 9)
    by_line = {site["line"]: site["bytes"] for site in result["breakdown"]["sites"]}
    assert by_line[6] == 256 * 256 * 4 // 64
    assert any("rank 3 of 64" in note for note in result["notes"])


@needs_emulator
@pytest.mark.slow
def test_gate_and_fit_take_the_world_from_the_configuration(tmp_path):
    write(tmp_path / "job.py", SHARDED)
    settings = 'gpu = "t4"\nworld-size = 8\nrank = 1\nranks = 2\ntargets = ["job.py:train"]'
    write(tmp_path / "pyproject.toml", f"[tool.memleak]\n{settings}")
    recorded = memleak("gate", "--update", "--json", "-", cwd=tmp_path).result
    assert (recorded["verdict"], recorded["rank"]) == ("pass", 1)
    assert recorded["metrics"]["resident_bytes"] == 256 * 256 * 4 // 8
    assert memleak("gate", "--json", "-", cwd=tmp_path).result["baseline"]
    other = memleak("gate", "--world-size", 16, "--json", "-", cwd=tmp_path)
    assert other.code == 3 and "recorded on 8 ranks, and this run has 16" in other.result["reason"]
    options = ["--vary", "batch=1000000..9000000:8000000", "--json", "-"]
    assert memleak("fit", *options, "job.py:train", cwd=tmp_path).result["metrics"]["largest_fit"] == 10**6


@needs_emulator
def test_pytest_runs_as_one_rank(tmp_path):
    tests = """
        import torch.distributed as dist

        def test_place():
            dist.init_process_group("nccl")
            assert (dist.get_rank(), dist.get_world_size()) == (2, 16)
    """
    write(tmp_path / "test_it.py", tests)
    options = ["--memleak-gpu=t4", "--memleak-world-size=16", "--memleak-rank=2"]
    done = run([sys.executable, "-m", "pytest", *options], cwd=tmp_path, timeout=120)
    assert done.code == 0, done.out
