"""The model and the habits that several scenarios share."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

Steps = Iterator[None]
# The shortest run that can pass. It is too short for ranks: the heaps of gloo's threads settle later.
STEPS = 32
BATCH = 8


def mlp(width: int, depth: int) -> nn.Sequential:
    return nn.Sequential(*(part for _ in range(depth) for part in (nn.Linear(width, width), nn.Tanh())))


def batch(width: int, device: torch.device) -> Tensor:
    return torch.randn(BATCH, width).to(device)


def loss_of(outputs: Tensor) -> Tensor:
    return (outputs - 0.5).square().mean()


@torch.no_grad()
def descend(model: nn.Module, lr: float = 0.01) -> None:
    """Take a plain SGD step, without the second or two that the first `torch.optim` optimizer costs."""
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.sub_(parameter.grad, alpha=lr)
            parameter.grad = None


def save_schedule() -> Iterator[bool]:
    """Say for each step whether to write the checkpoint: on the first, and then on every 16th."""
    return (step % 16 == 0 for step in itertools.count())
