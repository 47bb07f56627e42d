"""An int8 backward pass that saves memory, but peaks high and is wrong (bitsandbytes pull 23).

Every variant is held to the same three limits, because a saving that spoils the gradient is no fix.
"""

import torch

import memleak
from memleak.kernels.int8 import Dequantises, Int8Linear, KeepsCopies, Requantises

from ._training import STEPS, Steps, batch

WIDTH = 1024
LIMITS = {
    "step_peak_bytes": 4 * WIDTH**2,  # between the 2 and the 7 B for each weight that backward needs
    # Between 2 and 5 B for each weight. On a GPU, cuBLAS workspaces would drown that in resident_bytes.
    "layer_bytes": 3 * WIDTH**2,
    "gradient_error": 0.015,  # rounding one operand costs 0.8 %, and rounding both 1.1 %
}


def _backward_passes(kind: type[Int8Linear], device: torch.device, width: int) -> Steps:
    # On CPUs with half-precision units, oneDNN may repack the weight, which is not the layer's doing.
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    weight = torch.randn(width, width)
    grad = batch(width, device).half()
    exact = (grad.cpu().float() @ weight).to(device)
    layer = kind(weight).to(device)
    del weight
    while True:
        inputs = batch(width, device).half().requires_grad_()
        layer(inputs).backward(grad)
        assert inputs.grad is not None
        memleak.record("gradient_error", (inputs.grad - exact).norm() / exact.norm())
        memleak.record("layer_bytes", sum(buffer.untyped_storage().nbytes() for buffer in layer.buffers()))
        yield


@memleak.scenario(steps=STEPS, limits=LIMITS, expect=["limit:step_peak_bytes", "limit:gradient_error"])
def faulty(device: torch.device, width: int = WIDTH) -> Steps:
    """Backward quantises the weight a second time, by column, with a cast that truncates."""
    yield from _backward_passes(Requantises, device, width)


@memleak.scenario(steps=STEPS, limits=LIMITS)
def fixed(device: torch.device, width: int = WIDTH) -> Steps:
    """Backward widens the weight and multiplies in half precision (pull 33)."""
    yield from _backward_passes(Dequantises, device, width)


@memleak.scenario(steps=STEPS, limits=LIMITS, expect=["limit:layer_bytes"])
def keeps_copies(device: torch.device, width: int = WIDTH) -> Steps:
    """What both pull requests set out to replace: accurate, but larger than the half-precision layer."""
    yield from _backward_passes(KeepsCopies, device, width)
