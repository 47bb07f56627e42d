"""A frozen int8 linear layer, with three backward passes that trade memory against accuracy.

Inputs, outputs and gradients are half precision. The weight is (out, in), with one scale for each row.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

LARGEST_CODE = 127
# GPU int8 kernels read the weight in tiles of this many columns, so the layout is a second copy.
TILE = 32


def _row_scales(matrix: Tensor) -> Tensor:
    largest = matrix.abs().amax(dim=1).float()
    return largest.masked_fill(largest == 0, 1) / LARGEST_CODE


def quantise_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 codes and float32 scales, such that `codes * scales[:, None]` is close to `matrix`."""
    scales = _row_scales(matrix)
    return (matrix / scales[:, None]).round_().to(torch.int8), scales


def to_tiles(codes: Tensor) -> Tensor:
    """Rearrange (rows, columns) as (tiles, rows, TILE). The last tile is padded with zeros."""
    if padding := -codes.shape[1] % TILE:
        codes = nn.functional.pad(codes, (0, padding))
    return codes.reshape(len(codes), -1, TILE).transpose(0, 1).clone(memory_format=torch.contiguous_format)


def int8_linear(inputs: Tensor, tiles: Tensor, scales: Tensor) -> Tensor:
    """Quantise `inputs` by row, and multiply them with the transpose of a tiled matrix."""
    codes, input_scales = quantise_rows(inputs)
    total = inputs.new_zeros(len(inputs), len(scales), dtype=torch.float32)
    # float32 holds a tile's integer products exactly, and unlike int8 it multiplies on every device.
    for input_tile, tile in zip(to_tiles(codes), tiles, strict=True):
        total.addmm_(input_tile.float(), tile.float().T)
    return total.mul_(input_scales[:, None]).mul_(scales).half()


class _Int8Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: "Int8Linear") -> Tensor:
        ctx.layer = layer
        return int8_linear(inputs, layer.forward_tiles(), layer.scales)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.input_gradient(grad), None


_apply_layer: Callable[[Tensor, "Int8Linear"], Tensor] = _Int8Function.apply


class Int8Linear(nn.Module):
    """The forward pass that all three share."""

    scales: Tensor
    tiles: Tensor

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _apply_layer(inputs.reshape(-1, inputs.shape[-1]), self)
        return outputs.view(*inputs.shape[:-1], len(self.scales))

    def forward_tiles(self) -> Tensor:
        return self.tiles

    def input_gradient(self, grad: Tensor) -> Tensor:
        raise NotImplementedError

    def _keep(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)


class KeepsCopies(Int8Linear):
    """Before either pull request: the half weight stays, with a transposed int8 copy in both layouts.

    It keeps 5 B for each weight, and backward allocates nothing of the weight's size.
    """

    column_tiles: Tensor
    column_scales: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        codes, scales = quantise_rows(weight)
        column_codes, column_scales = quantise_rows(weight.T)
        self._keep(weight=weight.to(torch.half, copy=True), tiles=to_tiles(codes), scales=scales)
        column_tiles = to_tiles(column_codes)
        self._keep(column_codes=column_codes, column_tiles=column_tiles, column_scales=column_scales)

    def input_gradient(self, grad: Tensor) -> Tensor:
        return int8_linear(grad, self.column_tiles, self.column_scales)


class Requantises(Int8Linear):
    """Pull 23: backward rebuilds the transposed int8 copy from the codes, and quantises the gradient.

    It keeps 2 B for each weight, and backward needs 7 more.
    """

    codes: Tensor
    column_scales: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        codes, scales = quantise_rows(weight)
        self._keep(codes=codes, tiles=to_tiles(codes), scales=scales, column_scales=_row_scales(weight.T))

    def input_gradient(self, grad: Tensor) -> Tensor:
        return int8_linear(grad, to_tiles(self._column_codes()), self.column_scales)

    def _column_codes(self) -> Tensor:
        widened = self.codes.half()
        transposed = (widened * self.scales.half()[:, None]).T.contiguous()
        rescaled = transposed / self.column_scales.half()[:, None]
        # The cast truncates, which doubles its error. Without the clamp, overflow would differ by device.
        return rescaled.clamp_(-LARGEST_CODE, LARGEST_CODE).to(torch.int8)


class Dequantises(Int8Linear):
    """Pull 33: backward widens the codes and multiplies in half precision.

    It keeps 1 B for each weight, and backward needs 2 more.
    """

    codes: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        codes, scales = quantise_rows(weight)
        self._keep(codes=codes, scales=scales)

    def forward_tiles(self) -> Tensor:
        return to_tiles(self.codes)

    def input_gradient(self, grad: Tensor) -> Tensor:
        # On a CPU, half precision multiplies many times faster in this layout.
        transposed = self.codes.T.to(torch.half, memory_format=torch.contiguous_format)
        # A float32 scale would have the CPU make float32 temporaries of the whole weight.
        return nn.functional.linear(grad, transposed.mul_(self.scales.half()))
