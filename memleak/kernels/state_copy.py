"""Three ways to copy a state dict for saving, so that no entry drags a larger buffer into the file."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

State = Mapping[str, Tensor]
Device = torch.device | str
StateCopier = Callable[[State, Device], dict[str, Tensor]]


def clone_then_move(state: State, device: Device = "cpu") -> dict[str, Tensor]:
    """Copy as DeepSpeed 0.9.3 to 0.15.4 do. Each tensor exists twice on its own device for a moment."""
    return {name: tensor.detach().clone().to(device) for name, tensor in state.items()}


def clone_or_move(state: State, device: Device = "cpu") -> dict[str, Tensor]:
    """Copy as DeepSpeed does from 0.16.0.

    `cuda` does not equal `cuda:0`, so a target without an index gets a move that copies nothing.
    """
    target = torch.device(device)
    return {
        name: tensor.detach().clone() if tensor.device == target else tensor.detach().to(target)
        for name, tensor in state.items()
    }


def copy_once(state: State, device: Device = "cpu") -> dict[str, Tensor]:
    """Copy each tensor straight to the target, wherever it is. Tied entries share one copy."""
    copies: dict[object, Tensor] = {}
    copied = {}
    for name, tensor in state.items():
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if view not in copies:
            copies[view] = tensor.detach().to(device, copy=True)
        copied[name] = copies[view]
    return copied
