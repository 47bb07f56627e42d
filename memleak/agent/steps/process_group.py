"""Sets up the default process group for a workload that runs on several ranks."""

import functools
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from memleak.emulator.launch import current_emulation, lone_rank
from memleak.system.errors import UsageError


def join(rank: int, size: int, device: str, store: Path, *, may_use_cpu: bool) -> str:
    """Join the group through the file `store`, and return this rank's device."""
    if world := lone_rank():
        size, device = world.size, f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    elif device.startswith("cuda"):
        first = int(device.partition(":")[2])
        if first + size <= torch.cuda.device_count():
            device = f"cuda:{first + rank}"
            torch.cuda.set_device(device)
        elif may_use_cpu and not current_emulation():
            device = "cpu"
        else:
            cure = f"--gpus {first + size}" if current_emulation() else "--device cpu"
            raise UsageError(f"{size} ranks need a GPU each, from {device} on. Try {cure}.")
    elif device != "cpu":
        raise UsageError(f"Ranks cannot run on {device}, which has no collectives. Use --device cpu.")
    backend = "nccl" if world else "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size)
    initialise = dist.init_process_group

    @functools.wraps(initialise)
    def initialise_once(*args: Any, **kwargs: Any) -> None:
        """A workload written for torchrun sets up the group itself."""
        if not dist.is_initialized():
            initialise(*args, **kwargs)

    dist.init_process_group = initialise_once
    return device
