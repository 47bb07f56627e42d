"""Takes the place of DeepSpeed's fused Adam kernel, which it would compile with a CUDA toolkit."""

import ctypes
import functools
from types import ModuleType, SimpleNamespace
from typing import Any

_SCHEMA = (
    "adam(Tensor grad, Tensor(a!) weight, Tensor(b!) mean, Tensor(c!) square, float rate, float beta1, "
    "float beta2, float epsilon, int step, int decouples, int corrects, float decay) -> ()"
)


def adapt(fused_adam: ModuleType) -> None:
    """The optimizer itself runs as released, so its state is its own."""
    extension = SimpleNamespace(multi_tensor_adam=_update_all)
    vars(fused_adam)["FusedAdamBuilder"] = lambda: SimpleNamespace(load=lambda: extension)


@functools.cache
def _library() -> Any:
    import torch

    library = torch.library.Library("memleak_kernels", "FRAGMENT")
    library.define(_SCHEMA)
    library.impl("adam", _update, "CPU")
    library.impl("adam", lambda *_: None, "CUDA")  # the real one works in place, and allocates nothing
    ctypes.CDLL(None).memleak_emulator_wrap_kernels()
    return library


def _update_all(_chunk: int, _overflow: Any, lists: list[list[Any]], *numbers: float) -> None:
    import torch

    _library()
    with torch.no_grad():
        for tensors in zip(*lists, strict=True):
            torch.ops.memleak_kernels.adam(*tensors, *numbers)


def _update(grad: Any, weight: Any, mean: Any, square: Any, *numbers: float) -> None:
    """One step of Adam or, if the decay is decoupled, of AdamW. The arithmetic has 32 bits."""
    rate, beta1, beta2, epsilon, step, decouples, corrects, decay = numbers
    decayed = decay * weight.float()
    grad = grad.float() if decouples else grad.float() + decayed
    new_mean = mean.float().lerp(grad, 1 - beta1)
    new_square = square.float().lerp(grad.square(), 1 - beta2)
    bias1, bias2 = (1 - beta1**step, 1 - beta2**step) if corrects else (1, 1)
    change = new_mean / bias1 / ((new_square / bias2).sqrt() + epsilon)
    weight.copy_(weight.float() - rate * (change + decayed if decouples else change))
    mean.copy_(new_mean)
    square.copy_(new_square)
