"""The built-in scenarios at a second size, and the cases that need a device, for test_scenarios.py."""

import torch
from memleak.scenarios import (
    clone_before_move,
    int8_backward,
    lora_transposed_linear,
    optimizer_reload,
    zero1_checkpoint,
)
from torch import nn

import memleak
from memleak.kernels.adam8bit import Adam8bit

on_host = memleak.scenario(steps=32)
on_device = memleak.scenario(steps=32, needs_device=True)


@memleak.scenario(steps=32, expect=["growth:tensor"])
def lora_faulty(device):
    return lora_transposed_linear.faulty(device, width=100, depth=3)


@memleak.scenario(steps=32, expect=["checkpoint_bloat"])
def zero1_faulty(device, tmp_path):
    return zero1_checkpoint.faulty(device, tmp_path, width=100, shards=3)


@on_host
def zero1_fixed(device, tmp_path):
    return zero1_checkpoint.fixed(device, tmp_path, width=100, shards=3)


@on_device
def clone_faulty(device, tmp_path):
    return clone_before_move.faulty(device, tmp_path, state_bytes=320_000)


@on_device
def clone_fixed(device, tmp_path):
    return clone_before_move.fixed(device, tmp_path, state_bytes=320_000)


@memleak.scenario(steps=32, needs_device=True, expect=["checkpoint_bloat"])
def clone_unindexed_target(device, tmp_path):
    return clone_before_move.unindexed_target(device, tmp_path, state_bytes=320_000)


@on_host
def int8_faulty(device):
    return int8_backward.faulty(device, width=640)


@on_host
def int8_fixed(device):
    return int8_backward.fixed(device, width=640)


@on_host
def int8_keeps_copies(device):
    return int8_backward.keeps_copies(device, width=640)


@on_device
def reload_faulty(device, tmp_path):
    return optimizer_reload.faulty(device, tmp_path, size=10_001)


@on_device
def reload_fixed(device, tmp_path):
    return optimizer_reload.fixed(device, tmp_path, size=10_001)


@on_device
def reload_paged(device, tmp_path):
    return optimizer_reload.paged(device, tmp_path, size=10_001)


def train(optimizer):
    for parameter in optimizer.parameters:
        parameter.sin().sum().backward()
    optimizer.step()


def paged_before_loading(device, size):
    optimizer = Adam8bit([nn.Parameter(torch.rand(size).to(device)) for _ in range(4)], paged=True)
    train(optimizer)
    while True:
        yield


@on_device
def paged_large(device):
    return paged_before_loading(device, 2**20)


@on_device
def paged_small(device):
    return paged_before_loading(device, 10_001)


@on_device
def resumes_with_state_on_the_host(device, tmp_path):
    uninterrupted = Adam8bit([nn.Parameter(torch.rand(1000).to(device))])
    train(uninterrupted)
    torch.save(uninterrupted.state_dict(), tmp_path / "optimizer.pt")
    resumed = Adam8bit([nn.Parameter(uninterrupted.parameters[0].detach().clone())])
    resumed.load_state_dict(torch.load(tmp_path / "optimizer.pt", map_location="cpu"), move_to_device=False)
    while True:
        train(uninterrupted)
        train(resumed)
        memleak.record("difference", (resumed.parameters[0] - uninterrupted.parameters[0]).abs().max())
        memleak.record("tensors_moved", sum(not tensor.is_cpu for tensor in resumed.state[0].values()))
        yield
