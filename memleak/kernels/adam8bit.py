"""Adam with both moments stored in 8 bits, block by block, and bitsandbytes' `load_state_dict`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

BLOCK = 256
MOMENTS = ("mean", "square")


def _codebooks() -> dict[str, Tensor]:
    """Return 256 sorted values for each moment, closest together near zero, where most elements are."""
    negative, positive = torch.linspace(-1, 0, 128)[:-1], torch.linspace(0, 1, 129)
    # The second moment is a square, so it needs twice the exponent to resolve the same gradients.
    return {"mean": torch.cat([-(negative**2), positive**2]), "square": torch.linspace(0, 1, 256) ** 4}


def _blocks(flat: Tensor) -> Tensor:
    return nn.functional.pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)


def quantise_blocks(values: Tensor, codebook: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nearest code for each of the flat `values`, and the largest magnitude in each block."""
    blocks = _blocks(values)
    scales = blocks.abs().amax(dim=1)
    normalised = blocks / scales.masked_fill(scales == 0, 1)[:, None]
    codes = torch.bucketize(normalised, (codebook[:-1] + codebook[1:]) / 2, out_int32=True)
    return codes.flatten()[: len(values)].to(torch.uint8), scales


def dequantise_blocks(codes: Tensor, scales: Tensor, codebook: Tensor) -> Tensor:
    blocks = _blocks(codebook.index_select(0, codes.int())) * scales[:, None]
    return blocks.flatten()[: len(codes)]


class Adam8bit:
    """A step works wherever the state is: it borrows one parameter's state at a time and writes it back.

    With `paged`, the codes start on the host, which stands in for CUDA's managed memory.
    It is no `torch.optim.Optimizer`, because the first of those spends over a second importing the compiler.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        paged: bool = False,
    ) -> None:
        self.parameters = list(parameters)
        self.lr, self.betas, self.eps, self.paged = lr, betas, eps, paged
        self.steps: dict[int, int] = {}  # both by the parameter's position
        self.state: dict[int, dict[str, Tensor]] = {}
        self._shared_codebooks: dict[torch.device, dict[str, Tensor]] = {}

    @torch.no_grad()
    def step(self) -> None:
        """Update every parameter that has a gradient, and drop the gradients."""
        for index, parameter in enumerate(self.parameters):
            if parameter.grad is None:
                continue
            if index not in self.state:
                self.state[index] = self._new_state(parameter)
            self.steps[index] = self.steps.get(index, 0) + 1
            change = self._advance(self.state[index], parameter.grad.flatten().float(), self.steps[index])
            parameter.sub_(change.view_as(parameter), alpha=self.lr)
            parameter.grad = None

    def _new_state(self, parameter: Tensor) -> dict[str, Tensor]:
        device, size = parameter.device, parameter.numel()
        if device not in self._shared_codebooks:
            self._shared_codebooks[device] = {name: book.to(device) for name, book in _codebooks().items()}
        state, home = {}, "cpu" if self.paged else device
        for moment in MOMENTS:
            state[f"{moment}_codes"] = torch.zeros(size, dtype=torch.uint8, device=home)
            state[f"{moment}_scales"] = torch.zeros(-(-size // BLOCK), device=device)
            state[f"{moment}_codebook"] = self._shared_codebooks[device][moment]
        return state

    def _advance(self, state: dict[str, Tensor], grad: Tensor, step: int) -> Tensor:
        """Fold the gradient into both moments, and return Adam's direction."""
        corrected = []
        for moment, sample, beta in zip(MOMENTS, (grad, grad.square()), self.betas, strict=True):
            codes, scales = state[f"{moment}_codes"], state[f"{moment}_scales"]
            codebook = state[f"{moment}_codebook"].to(grad.device)
            average = dequantise_blocks(codes.to(grad.device), scales.to(grad.device), codebook)
            average.lerp_(sample, 1 - beta)
            new_codes, new_scales = quantise_blocks(average, codebook)
            codes.copy_(new_codes)
            scales.copy_(new_scales)
            corrected.append(average.div_(1 - beta**step))
        mean, square = corrected
        return mean.div_(square.sqrt_().add_(self.eps))

    def state_dict(self) -> dict[str, Any]:
        return {"steps": dict(self.steps), "state": {index: dict(s) for index, s in self.state.items()}}

    def load_state_dict(self, saved: Mapping[str, Any], move_to_device: bool = True) -> None:
        """Copy the saved state to each parameter's device, paged or not, or else keep it where it is."""
        for index, state in saved["state"].items():
            if index >= len(self.parameters) or len(state["mean_codes"]) != self.parameters[index].numel():
                raise ValueError(f"The saved state of parameter {index} does not fit this optimizer.")
        self.steps = dict(saved["steps"])
        self.state = {}  # first, so that the old and the new state are never both on the device
        for index, state in saved["state"].items():
            device = self.parameters[index].device
            self.state[index] = {
                name: tensor.to(device if move_to_device else tensor.device, copy=True)
                for name, tensor in state.items()
            }
