"""ZeRO-1's flat buffer, and sharded saves of the parameters that are views of it.

One process plays every rank in turn, so the updated partitions need no all-gather.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn


class PartitionedSGD:
    """SGD with momentum, whose state is split into one equal partition for each rank.

    It moves the parameters into one buffer. `torch.save` writes that whole buffer for any one of them.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], world_size: int = 2, lr: float = 0.01, momentum: float = 0.9
    ) -> None:
        self.parameters = list(parameters)
        self.world_size, self.lr, self.momentum = world_size, lr, momentum
        self.flat = self._flatten([parameter.detach() for parameter in self.parameters])
        offset = 0
        for parameter in self.parameters:
            parameter.data = self.flat[offset : offset + parameter.numel()].view_as(parameter)
            offset += parameter.numel()
        self.partitions = self.flat.chunk(world_size)
        self.velocities = [torch.zeros_like(partition) for partition in self.partitions]

    def _flatten(self, tensors: list[Tensor]) -> Tensor:
        padding = -sum(tensor.numel() for tensor in tensors) % self.world_size
        return torch.cat([*(tensor.flatten() for tensor in tensors), tensors[0].new_zeros(padding)])

    def step(self) -> None:
        """Update every partition, and drop the gradients. A missing gradient counts as zero."""
        flat = self._flatten([torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters])
        by_rank = zip(self.partitions, self.velocities, flat.chunk(self.world_size), strict=True)
        for partition, velocity, gradient in by_rank:
            partition.sub_(velocity.mul_(self.momentum).add_(gradient), alpha=self.lr)
        for parameter in self.parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        return {f"velocity.{rank}": velocity for rank, velocity in enumerate(self.velocities)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, velocity in self.state_dict().items():
            velocity.copy_(state[name])


def save_shards(state: Mapping[str, Tensor], folder: Path, count: int) -> list[Path]:
    """Write the entries in order over `count` files, as large models are saved."""
    entries = list(state.items())
    paths = [folder / f"shard-{index}.pt" for index in range(count)]
    for index, path in enumerate(paths):
        torch.save(dict(entries[len(entries) * index // count : len(entries) * (index + 1) // count]), path)
    return paths


def load_shards(folder: Path) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for path in sorted(folder.glob("shard-*.pt")):
        state |= torch.load(path, map_location="cpu", weights_only=True)
    return state
