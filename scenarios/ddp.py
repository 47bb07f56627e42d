"""DistributedDataParallel on 2 ranks, with and without a leak planted on rank 1 alone."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import memleak

from ._training import STEPS, Steps, batch, descend, loss_of, mlp

WIDTH = 256


def _train(device: torch.device, width: int, *, keep_outputs: bool) -> Steps:
    model = DistributedDataParallel(mlp(width, depth=2).to(device))
    predictions = []
    while True:
        outputs = model(batch(width, device))
        loss_of(outputs).backward()
        descend(model)
        if keep_outputs:
            predictions.append(outputs.detach())
        yield


@memleak.scenario(steps=4 * STEPS, ranks=2, expect=["growth"])
def faulty(device: torch.device, width: int = WIDTH) -> Steps:
    """Rank 1 collects its predictions, as the one rank that logs often does."""
    yield from _train(device, width, keep_outputs=dist.get_rank() == 1)


@memleak.scenario(ranks=2)
def fixed(device: torch.device, width: int = WIDTH) -> Steps:
    """The gradient buckets and the collectives settle, and nothing grows."""
    yield from _train(device, width, keep_outputs=False)
