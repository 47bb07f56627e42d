"""DeepSpeed's ZeRO-1 on 2 ranks: sharded saves bloat, unless its clone helper is called first."""

from pathlib import Path

import torch
import torch.distributed as dist

import memleak
from memleak.kernels.zero1 import save_shards

from .._training import Steps, batch, loss_of, mlp, save_schedule
from ..zero1_checkpoint import DEPTH, SHARDS, WIDTH
from ._deepspeed import config, import_deepspeed, start_engine

REQUIRES = ["deepspeed>=0.16.0"]


def _train(device: torch.device, folder: Path, width: int, *, clone: bool) -> Steps:
    deepspeed = import_deepspeed(device)
    from deepspeed.checkpoint.utils import clone_tensors_for_torch_save

    engine = start_engine(deepspeed, mlp(width, DEPTH), config(stage=1))
    for saving in save_schedule():
        engine.backward(loss_of(engine(batch(width, device))))
        engine.step()
        if saving and dist.get_rank() == 0:
            state = engine.module.state_dict()
            save_shards(clone_tensors_for_torch_save(state) if clone else state, folder, SHARDS)
        yield


@memleak.scenario(ranks=2, requires=REQUIRES, expect=["checkpoint_bloat"])
def faulty(device: torch.device, tmp_path: Path, width: int = WIDTH) -> Steps:
    yield from _train(device, tmp_path, width, clone=False)


@memleak.scenario(ranks=2, requires=REQUIRES)
def fixed(device: torch.device, tmp_path: Path, width: int = WIDTH) -> Steps:
    yield from _train(device, tmp_path, width, clone=True)
