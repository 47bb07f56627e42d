"""Under ZeRO-1, every shard of a checkpoint holds the whole model (DeepSpeed pull 3348).

The parameters are views of one flat buffer, and `torch.save` writes all the storage behind a view.
"""

from pathlib import Path

import torch

import memleak
from memleak.kernels.state_copy import copy_once
from memleak.kernels.zero1 import PartitionedSGD, save_shards

from ._training import STEPS, Steps, batch, loss_of, mlp, save_schedule

WIDTH = 512
DEPTH = 8
SHARDS = 4


def _train(device: torch.device, folder: Path, width: int, shards: int, *, clone: bool) -> Steps:
    model = mlp(width, DEPTH).to(device)
    optimizer = PartitionedSGD(model.parameters())
    for saving in save_schedule():
        loss_of(model(batch(width, device))).backward()
        optimizer.step()
        if saving:
            save_shards(copy_once(model.state_dict()) if clone else model.state_dict(), folder, shards)
        yield


@memleak.scenario(steps=STEPS, expect=["checkpoint_bloat"])
def faulty(device: torch.device, tmp_path: Path, width: int = WIDTH, shards: int = SHARDS) -> Steps:
    """The state dict is split over several files as it is."""
    yield from _train(device, tmp_path, width, shards, clone=False)


@memleak.scenario(steps=STEPS)
def fixed(device: torch.device, tmp_path: Path, width: int = WIDTH, shards: int = SHARDS) -> Steps:
    """Each tensor is copied out of the buffer first."""
    yield from _train(device, tmp_path, width, shards, clone=True)


@memleak.scenario(steps=STEPS)
def single_file(device: torch.device, tmp_path: Path, width: int = WIDTH) -> Steps:
    """One file for the whole state dict needs all of the buffer, so it wastes nothing."""
    yield from _train(device, tmp_path, width, shards=1, clone=False)
