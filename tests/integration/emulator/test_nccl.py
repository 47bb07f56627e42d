"""NCCL between ranks that really run, and on a rank that has no peers."""

import json
import sys

import pytest
from support import memleak, needs_emulator, write

pytestmark = [needs_emulator, pytest.mark.slow]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
JOB = """
    import json, os, warnings, torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from memleak.emulator.notes import read_omissions, values_of

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    rank, seen = dist.get_rank(), {}
    for name, factor in {"host": 0.5 + rank, "card": torch.tensor([0.5 + rank], device="cuda")}.items():
        dist.all_reduce(total := torch.full([3], 4.0, device="cuda"), dist._make_nccl_premul_sum(factor))
        seen[name] = total[2].item()
    model = fully_shard(torch.nn.Linear(4, 2, bias=False, device="cuda"))
    model.set_gradient_divide_factor(16)
    model(torch.ones(1, 4, device="cuda")).sum().backward()
    seen |= {"gradient": model.weight.grad.to_local().max().item(), "values": values_of(read_omissions())}

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2, device="cuda"))
        for _ in range(3):
            model(torch.ones(1, 4, device="cuda")).sum().backward()
    seen["warnings"] = [str(one.message) for one in warned]

    descriptors = []
    for _ in range(4):
        dist.all_reduce(total, group=(group := dist.new_group()))
        dist.barrier()
        dist.distributed_c10d._abort_process_group(group)
        descriptors.append(len(os.listdir("/proc/self/fd")))
    if rank == 0:
        print(json.dumps(seen | {"left open": descriptors[-1] - descriptors[0]}))
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("words", "total", "values"),
    [(["--gpus", 2, *TORCHRUN], 8, "exact"), (["--world-size", 2, sys.executable], 4, "partial")],
    ids=["two ranks", "no peers"],
)
def test_sums_with_a_factor_ddp_and_an_abort(tmp_path, words, total, values):
    done = memleak("emulate", "--gpu", "h100", *words, write(tmp_path / "job.py", JOB))
    assert done.code == 0, done.err
    expected = {"host": total, "card": total, "gradient": 0.125, "values": values}
    assert json.loads(done.out) == expected | {"warnings": [], "left open": 0}
