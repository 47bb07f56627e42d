"""DeepSpeed's clone helper: 0.15.4 makes a needless copy on the device, and 0.16.0 does not."""

from pathlib import Path

import torch

import memleak
from memleak.kernels.state_copy import StateCopier

from .._training import STEPS, Steps
from ..clone_before_move import LIMITS, STATE_BYTES, save_adapter_from_device, save_from_host
from ._deepspeed import import_deepspeed

BEFORE_THE_FIX = ["deepspeed==0.15.4"]
WITH_THE_FIX = ["deepspeed>=0.16.0"]


def _helper(device: torch.device) -> StateCopier:
    import_deepspeed(device)
    from deepspeed.checkpoint.utils import clone_tensors_for_torch_save

    helper: StateCopier = clone_tensors_for_torch_save
    return helper


@memleak.scenario(
    steps=STEPS, needs_device=True, requires=BEFORE_THE_FIX, limits=LIMITS, expect=["limit:step_peak_bytes"]
)
def faulty(device: torch.device, tmp_path: Path, state_bytes: int = STATE_BYTES) -> Steps:
    yield from save_from_host(_helper(device), device, tmp_path, state_bytes)


@memleak.scenario(steps=STEPS, needs_device=True, requires=WITH_THE_FIX, limits=LIMITS)
def fixed(device: torch.device, tmp_path: Path, state_bytes: int = STATE_BYTES) -> Steps:
    yield from save_from_host(_helper(device), device, tmp_path, state_bytes)


@memleak.scenario(steps=STEPS, needs_device=True, requires=WITH_THE_FIX, expect=["checkpoint_bloat"])
def unindexed_target(device: torch.device, tmp_path: Path, state_bytes: int = STATE_BYTES) -> Steps:
    """The fix copies nothing for a target such as `cuda`, which does not equal `cuda:0`."""
    yield from save_adapter_from_device(_helper(device), device, tmp_path, state_bytes)
