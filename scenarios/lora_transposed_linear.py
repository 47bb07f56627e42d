"""ZeRO-3 keeps every transposed weight that LoRA hands it (DeepSpeed pull 3413).

Each kept view pins the buffer that was gathered for its step, so a step leaks all the transposed weights.
"""

import torch
from torch import nn

import memleak
from memleak.kernels.zero3 import Linear, LoraLinear, linear_with_global_map, linear_with_saved_weight

from ._training import STEPS, Steps, batch, descend, loss_of

WIDTH = 512
DEPTH = 4


def _fine_tune(linear: Linear, device: torch.device, width: int, depth: int, *, transposed: bool) -> Steps:
    bases = (nn.Linear(width, width).to(device) for _ in range(depth))
    model = nn.Sequential(*(LoraLinear(base, linear, transposed=transposed) for base in bases))
    while True:
        loss_of(model(batch(width, device))).backward()
        descend(model)
        yield


@memleak.scenario(steps=STEPS, expect=["growth"])
def faulty(device: torch.device, width: int = WIDTH, depth: int = DEPTH) -> Steps:
    """The linear function stores its weight in a global map, under `id(weight)`."""
    yield from _fine_tune(linear_with_global_map, device, width, depth, transposed=True)


@memleak.scenario(steps=STEPS)
def fixed(device: torch.device, width: int = WIDTH, depth: int = DEPTH) -> Steps:
    """The weight is saved on the autograd context, and is freed with the graph."""
    yield from _fine_tune(linear_with_saved_weight, device, width, depth, transposed=True)


@memleak.scenario(steps=STEPS)
def untransposed(device: torch.device, width: int = WIDTH, depth: int = DEPTH) -> Steps:
    """The faulty function is clean when it gets the parameter itself, which is how the fault hid."""
    yield from _fine_tune(linear_with_global_map, device, width, depth, transposed=False)
