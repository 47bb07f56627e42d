"""bitsandbytes' Adam8bit loads its state onto the device, unless it is given move_to_device=False."""

from pathlib import Path

import torch
from torch import nn

import memleak

from .._training import STEPS, Steps
from ..optimizer_reload import COUNT, LIMITS, SIZE

REQUIRES = ["bitsandbytes>=0.50.2"]  # the state is made by a step on the CPU, which 0.44.0 cannot take


def _resume(device: torch.device, folder: Path, size: int, *, move_to_device: bool) -> Steps:
    from bitsandbytes.optim import Adam8bit

    parameters = [nn.Parameter(torch.rand(size)) for _ in range(COUNT)]
    optimizer = Adam8bit(parameters)
    for parameter in parameters:
        parameter.square().sum().backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")

    parameters = [nn.Parameter(parameter.detach().to(device)) for parameter in parameters]
    optimizer = Adam8bit(parameters)
    saved = torch.load(folder / "optimizer.pt", weights_only=True)
    while True:
        optimizer.load_state_dict(saved, move_to_device=move_to_device)
        yield


@memleak.scenario(
    steps=STEPS, needs_device=True, requires=REQUIRES, limits=LIMITS, expect=["limit:resident_bytes"]
)
def faulty(device: torch.device, tmp_path: Path, size: int = SIZE) -> Steps:
    yield from _resume(device, tmp_path, size, move_to_device=True)


@memleak.scenario(steps=STEPS, needs_device=True, requires=REQUIRES, limits=LIMITS)
def fixed(device: torch.device, tmp_path: Path, size: int = SIZE) -> Steps:
    yield from _resume(device, tmp_path, size, move_to_device=False)
