import copy

import pytest
import torch
from torch import nn

from memleak.kernels import zero3

LINEARS = [zero3.linear_with_global_map, zero3.linear_with_saved_weight]
every_linear = pytest.mark.parametrize("linear", LINEARS, ids=["global_map", "saved_weight"])


@pytest.fixture(autouse=True)
def seeded_and_emptied():
    torch.manual_seed(0)
    yield
    zero3.weights_by_id.clear()


class PlainLora(nn.Module):
    def __init__(self, base, sharded):
        super().__init__()
        self.base = copy.deepcopy(base).requires_grad_(False)
        self.down = nn.Parameter(sharded.down.detach().clone())
        self.up = nn.Parameter(sharded.up.detach().clone())

    def forward(self, inputs):
        return self.base(inputs) + inputs @ (self.up @ self.down).T


def train_steps(layer, count):
    for _ in range(count):
        layer(torch.randn(2, 6, requires_grad=True)).sum().backward()


def pinned_buffers():
    storages = (weight.untyped_storage() for weight in zero3.weights_by_id.values())
    return {storage.data_ptr(): storage.nbytes() for storage in storages if storage.nbytes()}


@every_linear
@pytest.mark.parametrize("with_bias", [True, False])
def test_linear_matches_torch(linear, with_bias):
    inputs, weight, bias = (torch.randn(shape, requires_grad=True) for shape in [(2, 3, 5), (7, 5), (7,)])
    arguments = (inputs, weight, bias if with_bias else None)
    leaves = [tensor for tensor in arguments if tensor is not None]
    grad = torch.randn(2, 3, 7)
    ours, plain = linear(*arguments), nn.functional.linear(*arguments)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        torch.autograd.grad(ours, leaves, grad), torch.autograd.grad(plain, leaves, grad)
    )


@every_linear
@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize("world_size", [1, 4])
def test_lora_trains_like_plain_torch(linear, transposed, world_size):
    bases = [nn.Linear(6, 9), nn.Linear(9, 5, bias=False)]
    ours = nn.Sequential(
        *(zero3.LoraLinear(base, linear, transposed=transposed, world_size=world_size) for base in bases)
    )
    plain = nn.Sequential(*map(PlainLora, bases, ours))
    for _ in range(4):
        inputs = torch.randn(3, 6)
        torch.testing.assert_close(ours(inputs), plain(inputs))
        for model in (ours, plain):
            model.zero_grad()
            model(inputs).square().mean().backward()
        for name, parameter in ours.named_parameters():
            twin = plain.get_parameter(name)
            torch.testing.assert_close(parameter.grad, twin.grad)
            parameter.data -= 0.1 * parameter.grad
            twin.data -= 0.1 * twin.grad
    assert all(layer.down.grad.any() for layer in ours)


@every_linear
def test_weight_is_released_after_forward_and_after_backward(linear):
    layer = zero3.LoraLinear(nn.Linear(6, 9), linear, transposed=False)
    outputs = layer(torch.randn(2, 6, requires_grad=True))
    assert layer.weight.parameter.numel() == 0
    outputs.sum().backward()
    assert layer.weight.parameter.numel() == 0


def test_each_transposed_call_pins_one_gathered_buffer():
    train_steps(zero3.LoraLinear(nn.Linear(6, 9), zero3.linear_with_global_map, transposed=True), 5)
    assert list(pinned_buffers().values()) == [6 * 9 * 4] * 5


def test_the_parameter_itself_pins_nothing():
    train_steps(zero3.LoraLinear(nn.Linear(6, 9), zero3.linear_with_global_map, transposed=False), 5)
    assert len(zero3.weights_by_id) == 1
    assert pinned_buffers() == {}


def test_on_one_rank_only_the_views_leak():
    layer = zero3.LoraLinear(nn.Linear(6, 9), zero3.linear_with_global_map, transposed=True, world_size=1)
    train_steps(layer, 5)
    assert len(zero3.weights_by_id) == 5
    assert list(pinned_buffers()) == [layer.weight.shards[0].data_ptr()]
