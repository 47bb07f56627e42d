"""Llamas for `memleak fit`: the 8B one with LoRA adapters on its attention, and one of 0.5B trained whole."""

import torch
from llama import SIZES, Llama
from torch import nn
from torch.nn import functional as F


class Adapted(nn.Module):
    def __init__(self, frozen, rank=16):
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden):
        return self.frozen(hidden) + self.up(self.down(hidden))


def train(device, batch_size=1, positions=256):
    *shape, _, _, dtype = SIZES["8b"]
    torch.set_default_dtype(dtype)
    with torch.device(device):
        model = Llama(*shape).requires_grad_(False)
        for block in model.blocks:
            for name in ("query", "key", "value", "out"):
                setattr(block, name, Adapted(getattr(block, name)))
    return stepping(model, device, batch_size, positions)


def train_whole(device, batch_size=1, positions=512):
    """At small sizes its peak is in the optimizer's step, which says nothing about the edge."""
    with torch.device(device):
        model = Llama(32_000, 2048, 5632, 8, 16, 16)
    return stepping(model, device, batch_size, positions)


def stepping(model, device, batch_size, positions):
    optimizer = torch.optim.AdamW(one for one in model.parameters() if one.requires_grad)

    def step():
        tokens = torch.randint(model.head.out_features, (batch_size, positions), device=device)
        F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
