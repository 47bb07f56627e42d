"""Loading 8-bit Adam's state pulls all of it onto the device (bitsandbytes pull 1344).

The state was kept on the host because it does not fit, so resuming runs out of memory.
"""

from pathlib import Path

import torch
from torch import nn

import memleak
from memleak.kernels.adam8bit import Adam8bit

from ._training import STEPS, Steps

COUNT = 4
SIZE = 2**20
# The float32 parameters, and half of the state's 2 B for each element as room for CUDA's rounding.
LIMITS = {"resident_bytes": COUNT * SIZE * (4 + 1)}


def _train_and_save(path: Path, size: int) -> list[torch.Tensor]:
    parameters = [nn.Parameter(torch.rand(size)) for _ in range(COUNT)]
    optimizer = Adam8bit(parameters)
    for parameter in parameters:
        parameter.square().sum().backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), path)
    return [parameter.detach() for parameter in parameters]


def _resume(device: torch.device, folder: Path, size: int, *, move_to_device: bool, paged: bool) -> Steps:
    path = folder / "optimizer.pt"
    parameters = [nn.Parameter(weights.to(device)) for weights in _train_and_save(path, size)]
    optimizer = Adam8bit(parameters, paged=paged)
    saved = torch.load(path, weights_only=True)
    while True:
        optimizer.load_state_dict(saved, move_to_device=move_to_device)
        yield


@memleak.scenario(steps=STEPS, needs_device=True, limits=LIMITS, expect=["limit:resident_bytes"])
def faulty(device: torch.device, tmp_path: Path, size: int = SIZE) -> Steps:
    """The state follows its parameters to the device."""
    yield from _resume(device, tmp_path, size, move_to_device=True, paged=False)


@memleak.scenario(steps=STEPS, needs_device=True, limits=LIMITS)
def fixed(device: torch.device, tmp_path: Path, size: int = SIZE) -> Steps:
    """With `move_to_device=False`, the device holds the parameters and nothing else."""
    yield from _resume(device, tmp_path, size, move_to_device=False, paged=False)


@memleak.scenario(steps=STEPS, needs_device=True, limits=LIMITS, expect=["limit:resident_bytes"])
def paged(device: torch.device, tmp_path: Path, size: int = SIZE) -> Steps:
    """A paged optimizer starts with its codes off the device, but loads them as ordinary device memory."""
    yield from _resume(device, tmp_path, size, move_to_device=True, paged=True)
