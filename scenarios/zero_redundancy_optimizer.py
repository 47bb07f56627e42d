"""torch's ZeroRedundancyOptimizer on 2 ranks: with bucket views, one saved layer carries its whole bucket.

Nothing is planted here. `parameters_as_bucket_view=True` has the fault of `zero1-checkpoint`.
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import memleak

from ._training import Steps, batch, loss_of, mlp, save_schedule

WIDTH = 256
DEPTH = 4


def _train(device: torch.device, folder: Path, width: int, *, compact: bool) -> Steps:
    layers = mlp(width, DEPTH).to(device)
    model = DistributedDataParallel(layers)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, parameters_as_bucket_view=True)
    for saving in save_schedule():
        loss_of(model(batch(width, device))).backward()
        optimizer.step()
        optimizer.zero_grad()
        if saving and dist.get_rank() == 0:
            state = layers[0].state_dict()
            torch.save(memleak.compact(state) if compact else state, folder / "layer.pt")
        yield


@memleak.scenario(ranks=2, expect=["checkpoint_bloat"])
def faulty(device: torch.device, tmp_path: Path, width: int = WIDTH) -> Steps:
    """One layer's state dict is saved as it is."""
    yield from _train(device, tmp_path, width, compact=False)


@memleak.scenario(ranks=2)
def fixed(device: torch.device, tmp_path: Path, width: int = WIDTH) -> Steps:
    """It goes through `memleak.compact` first."""
    yield from _train(device, tmp_path, width, compact=True)
