"""Trains the 8B Llama under FSDP2, as a script for torchrun. Its argument is the number of steps."""

import json
import os
import sys

import torch
import torch.distributed as dist
from llama import SIZES, Llama
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F


def main(steps):
    *shape, batch, positions, dtype = SIZES["8b"]
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    with torch.device("meta"):
        model = Llama(*shape)
    shapes = [list(parameter.shape) for parameter in model.parameters()]
    for module in (*model.blocks, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32))
    model.to_empty(device="cuda")
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(int(steps)):
        tokens = torch.randint(shape[0], (batch, positions), device="cuda")
        F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    print(json.dumps(shapes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
