"""Copying a state dict to the host first clones it on the device (DeepSpeed pull 6761).

Nothing stays behind, but the peak rises by the largest tensor, just when the device is at its fullest.
"""

from pathlib import Path

import torch

import memleak
from memleak.kernels.state_copy import StateCopier, clone_or_move, clone_then_move, copy_once

from ._training import STEPS, Steps, save_schedule

STATE_BYTES = 16 * 2**20
LIMITS = {"step_peak_bytes": 0}  # a copy to the host needs no device memory at all


def flat_state(device: torch.device, state_bytes: int) -> dict[str, torch.Tensor]:
    """Return views of one buffer, as ZeRO leaves them: a half of it, a quarter and two eighths."""
    eighth = state_bytes // 8 // torch.float32.itemsize
    views = torch.rand(8 * eighth).to(device).split([4 * eighth, 2 * eighth, eighth, eighth])
    return dict(zip(("embedding", "attention", "head", "adapter"), views, strict=True))


def save_from_host(copy: StateCopier, device: torch.device, folder: Path, state_bytes: int) -> Steps:
    state = flat_state(device, state_bytes)
    for saving in save_schedule():
        on_host = copy(state, torch.device("cpu"))
        if saving:
            torch.save(on_host, folder / "model.pt")
        del on_host
        yield


def save_adapter_from_device(
    copy: StateCopier, device: torch.device, folder: Path, state_bytes: int
) -> Steps:
    adapter = {"adapter": flat_state(device, state_bytes)["adapter"]}
    for saving in save_schedule():
        if saving:
            torch.save(copy(adapter, device.type), folder / "adapter.pt")
        yield


@memleak.scenario(steps=STEPS, needs_device=True, limits=LIMITS, expect=["limit:step_peak_bytes"])
def faulty(device: torch.device, tmp_path: Path, state_bytes: int = STATE_BYTES) -> Steps:
    """Each tensor is cloned where it is, and the clone is moved."""
    yield from save_from_host(clone_then_move, device, tmp_path, state_bytes)


@memleak.scenario(steps=STEPS, needs_device=True, limits=LIMITS)
def fixed(device: torch.device, tmp_path: Path, state_bytes: int = STATE_BYTES) -> Steps:
    """Each tensor is copied once, straight to the host."""
    yield from save_from_host(copy_once, device, tmp_path, state_bytes)


@memleak.scenario(steps=STEPS, needs_device=True, expect=["checkpoint_bloat"])
def unindexed_target(device: torch.device, tmp_path: Path, state_bytes: int = STATE_BYTES) -> Steps:
    """The upstream fix copies nothing for a target such as `cuda`, so the bloat is back."""
    yield from save_adapter_from_device(clone_or_move, device, tmp_path, state_bytes)
