"""Sets all remedies up, before the program makes its first tensor."""

import torch

from memleak.agent.probes.allocator_settings import expandable_setting, set_allocator_settings
from memleak.agent.remedies import activations, optimizers, release, sharding
from memleak.agent.remedies.program import Program
from memleak.model import remedies


def apply_remedies(wanted: frozenset[str], offers: dict[str, str]) -> None:
    """Apply those that are `wanted`. With none, add the line of each that applies to `offers`."""
    program = Program(wanted, offers)
    for name, set_up in _SET_UPS.items():
        if name in wanted or not wanted:
            set_up(program)


def _expand_segments(program: Program) -> None:
    torch.cuda._lazy_call(lambda: _set_expandable(program))


def _set_expandable(program: Program) -> None:
    setting = expandable_setting() if torch.cuda.get_allocator_backend() == "native" else None
    if setting and program.offer(remedies.EXPANDABLE_SEGMENTS, f"export {setting}"):
        set_allocator_settings(setting.partition("=")[2])


_SET_UPS = {
    remedies.EXPANDABLE_SEGMENTS: _expand_segments,
    remedies.FUSED: optimizers.fuse,
    remedies.RELEASE: release.release,
    remedies.CHECKPOINTING: activations.recompute,
    remedies.OFFLOAD: activations.offload,
    remedies.BF16: activations.autocast,
    remedies.EIGHT_BIT: optimizers.use_eight_bits,
    remedies.SHARD: sharding.shard,
}
