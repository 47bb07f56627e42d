"""bitsandbytes' Linear8bitLt, forward and backward: nothing grows, and the gradient is accurate.

There is no faulty variant, because pull 23 was never released.
"""

import torch

import memleak

from .._training import STEPS, Steps, batch
from ..int8_backward import LIMITS, WIDTH


@memleak.scenario(
    steps=STEPS, requires=["bitsandbytes>=0.50.2"], limits={"gradient_error": LIMITS["gradient_error"]}
)
def fixed(device: torch.device, width: int = WIDTH) -> Steps:
    from bitsandbytes.nn import Linear8bitLt

    weight = torch.randn(width, width)
    layer = Linear8bitLt(width, width, bias=False, has_fp16_weights=False)
    layer.load_state_dict({"weight": weight})
    layer.to(device)  # this is what quantises it
    assert layer.weight.dtype == torch.int8
    grad = batch(width, device).half()
    exact = (grad.cpu().float() @ weight).to(device)
    del weight
    while True:
        inputs = batch(width, device).half().requires_grad_()
        layer(inputs).backward(grad)
        assert inputs.grad is not None
        memleak.record("gradient_error", (inputs.grad - exact).norm() / exact.norm())
        yield
