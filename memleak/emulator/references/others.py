"""The remaining operators that need a reference."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from memleak.emulator.references.registry import aten, gradients, reference


@reference("_softmax")
def softmax(scores: Tensor, axis: int, widens: bool) -> Any:
    return aten._softmax(scores.float() if widens else scores, axis, False)


@reference("_log_softmax")
def log_softmax(scores: Tensor, axis: int, widens: bool) -> Any:
    return aten._log_softmax(scores.float() if widens else scores, axis, False)


@reference("log_sigmoid_backward")
def log_sigmoid_backward(grad: Tensor, values: Tensor, _: Tensor) -> Tensor:
    return grad * (-values).sigmoid()


@reference("mm.dtype", "mm.dtype_out", "bmm.dtype", "bmm.dtype_out")
def product(left: Tensor, right: Tensor, _: torch.dtype, *, out: Tensor | None = None) -> Tensor:
    return torch.matmul(left, right, out=out)


@reference("addmm.dtype", "addmm.dtype_out", "baddbmm.dtype", "baddbmm.dtype_out")
def product_and_sum(base: Tensor, left: Tensor, right: Tensor, _: torch.dtype, **keywords: Any) -> Tensor:
    return (torch.addmm if left.dim() == 2 else torch.baddbmm)(base, left, right, **keywords)


@reference("histc")
def histogram(values: Tensor, *arguments: Any) -> Any:
    """Only CUDA's takes integers, as when tokens are counted for each expert."""
    return aten.histc(values if values.is_floating_point() else values.double(), *arguments)


@reference("cudnn_grid_sampler")
def grid_sampler(images: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(images, grid, align_corners=True)


@reference("cudnn_grid_sampler_backward")
def grid_sampler_backward(images: Tensor, grid: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    return gradients([grid_sampler(images.requires_grad_(), grid.requires_grad_())], [grad], [images, grid])


@reference("_cudnn_ctc_loss", "_cudnn_ctc_loss.Tensor")
def ctc_loss(log_probs: Tensor, targets: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    input_lengths, target_lengths, blank, _, zero_infinity = arguments
    losses = aten._ctc_loss(
        log_probs.requires_grad_(), targets, input_lengths, target_lengths, blank, zero_infinity
    )[0]
    return losses.detach(), gradients([losses], [torch.ones_like(losses)], [log_probs])[0]


@reference("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """The CPU's fast path leaves out what CUDA always gives: each index's bag, and the bags' sizes."""
    output, _, _, chosen = aten._embedding_bag(weight, indices, offsets, *arguments)
    bags = torch.bucketize(torch.arange(len(indices)), offsets[: len(output)].contiguous(), right=True) - 1
    padding = arguments[5] if len(arguments) > 5 else -1
    return output, bags, torch.bincount(bags[indices != padding], minlength=len(offsets)), chosen
