"""Copy part of a live storage, with nothing temporary on the device that it leaves."""

import math

import torch

from memleak.checkpoints.footprint import Footprint

STAGING_BYTES = 16 * 2**20
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


def copy_bytes(storage: torch.UntypedStorage, part: Footprint, device: torch.device) -> torch.UntypedStorage:
    """Return a new storage on `device` that holds the bytes of `part` side by side."""
    axes = part.axes[::-1]
    word = math.gcd(max(_WORDS), part.start, part.run, *(stride for stride, _ in axes))
    shape = [*(count for _, count in axes), part.run // word]
    strides = [*(stride // word for stride, _ in axes), 1]
    source = torch.empty(0, dtype=_WORDS[word], device=storage.device)
    source.set_(storage, part.start // word, shape, strides)
    target = torch.empty(shape, dtype=source.dtype, device=device)
    _copy(source, target)
    return target.untyped_storage()


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    """Between devices torch first makes a strided source dense, on the source. So send only whole spans."""
    if source.device == target.device or source.is_contiguous():
        target.copy_(source)
        return
    span = 1 + sum((size - 1) * stride for size, stride in zip(source.shape, source.stride(), strict=True))
    if span * source.element_size() <= STAGING_BYTES:
        staged = torch.empty(span, dtype=source.dtype, device=target.device)
        staged.copy_(source.as_strided([span], [1]))
        target.copy_(staged.as_strided(source.shape, source.stride()))
    elif len(source) == 1:
        _copy(source[0], target[0])
    else:
        half = len(source) // 2
        _copy(source[:half], target[:half])
        _copy(source[half:], target[half:])
