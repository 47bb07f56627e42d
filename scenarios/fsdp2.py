"""FSDP2 on 2 ranks, with and without a planted leak of gathered weights."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import memleak

from ._training import STEPS, Steps, batch, descend, loss_of, mlp

WIDTH = 256
_REQUIRES = ["torch>=2.10"]  # the oldest that was tried in which FSDP2 runs on a CPU


def _train(device: torch.device, width: int, *, keep_weights: bool) -> Steps:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    model = mlp(width, depth=2).to(device)
    layers = [module for module in model if isinstance(module, nn.Linear)]
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    history = []
    while True:
        loss_of(model(batch(width, device))).backward()
        descend(model)
        sharded = layers[0].weight.detach()
        assert isinstance(sharded, DTensor)
        history.append(sharded.full_tensor())
        if not keep_weights:
            del history[:-1]
        yield


@memleak.scenario(steps=STEPS, ranks=2, expect=["growth"], requires=_REQUIRES)
def faulty(device: torch.device, width: int = WIDTH) -> Steps:
    """Every step gathers one layer's weight to look at it, and all the copies are kept."""
    yield from _train(device, width, keep_weights=True)


@memleak.scenario(ranks=2, requires=_REQUIRES)
def fixed(device: torch.device, width: int = WIDTH) -> Steps:
    """Only the latest copy is kept. FSDP2's own gathers and releases leave nothing behind."""
    yield from _train(device, width, keep_weights=False)
