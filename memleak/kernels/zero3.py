"""ZeRO-3's gather and release under a LoRA layer, with the linear function of DeepSpeed 0.9.1 and 0.9.2.

One process holds every rank's shard, so a concatenation stands in for the all-gather.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]

# Never emptied. That is harmless for parameters, whose ids repeat, but `weight.T` is new on every call.
weights_by_id: dict[int, Tensor] = {}


def _linear_gradients(needed: tuple[bool, ...], inputs: Tensor, weight: Tensor, grad: Tensor) -> Gradients:
    rows = grad.reshape(-1, grad.shape[-1])
    return (
        grad @ weight if needed[0] else None,
        rows.T @ inputs.reshape(-1, inputs.shape[-1]) if needed[1] else None,
        rows.sum(0) if needed[2] else None,
    )


class _WeightInGlobalMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weights_by_id[id(weight)] = weight
        ctx.weight_id = id(weight)
        ctx.save_for_backward(inputs)
        return nn.functional.linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (inputs,) = ctx.saved_tensors
        return _linear_gradients(ctx.needs_input_grad, inputs, weights_by_id[ctx.weight_id], grad)


class _WeightOnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return nn.functional.linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        inputs, weight = ctx.saved_tensors
        return _linear_gradients(ctx.needs_input_grad, inputs, weight, grad)


linear_with_global_map: Linear = _WeightInGlobalMap.apply
linear_with_saved_weight: Linear = _WeightOnContext.apply


class _CallInBackward(torch.autograd.Function):
    """The identity, which calls back when the gradient passes through it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, callback: Callable[[], None]) -> Tensor:
        ctx.callback = callback
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.callback()
        return grad, None


_call_in_backward: Callable[[Tensor, Callable[[], None]], Tensor] = _CallInBackward.apply


class ShardedWeight:
    """A frozen parameter that holds data only between `gather` and `release`."""

    def __init__(self, weight: Tensor, world_size: int) -> None:
        self.shape = weight.shape
        self.shards = [shard.clone() for shard in weight.detach().flatten().tensor_split(world_size)]
        self.parameter = nn.Parameter(weight.new_empty(0), requires_grad=False)

    def gather(self) -> None:
        # A lone rank has the whole weight already, so it needs no new buffer.
        whole = torch.cat(self.shards) if len(self.shards) > 1 else self.shards[0]
        self.parameter.data = whole.view(self.shape)

    def release(self) -> None:
        self.parameter.data = self.parameter.new_empty(0)


class LoraLinear(nn.Module):
    """A sharded, frozen copy of `base`, plus a trainable low-rank update.

    With `transposed`, the weight is stored as (in, out), as in GPT-2, and `linear` is given `weight.T`.
    """

    def __init__(
        self, base: nn.Linear, linear: Linear, *, transposed: bool, rank: int = 4, world_size: int = 2
    ) -> None:
        super().__init__()
        self.linear = linear
        self.transposed = transposed
        self.weight = ShardedWeight(base.weight.T if transposed else base.weight, world_size)
        self.bias = None if base.bias is None else base.bias.detach().clone()
        down = torch.randn(rank, base.in_features) / base.in_features**0.5
        self.down = nn.Parameter(down.to(base.weight))
        self.up = nn.Parameter(base.weight.new_zeros(base.out_features, rank))

    def forward(self, inputs: Tensor) -> Tensor:
        return self._frozen_part(inputs) + inputs @ self.down.T @ self.up.T

    def _frozen_part(self, inputs: Tensor) -> Tensor:
        # Backward meets the two callbacks in reverse: it gathers, multiplies, then releases.
        inputs = _call_in_backward(inputs, self.weight.release)
        self.weight.gather()
        weight = self.weight.parameter
        outputs = self.linear(inputs, weight.T if self.transposed else weight, self.bias)
        self.weight.release()
        return _call_in_backward(outputs, self.weight.gather)
