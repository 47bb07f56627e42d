"""Sets all remedies up, before the program makes its first tensor."""

import torch

from memleak.agent.probes.allocator_settings import expandable_setting, set_allocator_settings
from memleak.agent.remedies import activations, optimizers, release, sharding
from memleak.agent.remedies.program import Program
from memleak.model.remedies import EXPANDABLE_SEGMENTS, SHARD


def apply_remedies(wanted: frozenset[str], offers: dict[str, str]) -> None:
    """Apply those that are `wanted`. The line of each that the program has a use for is added to `offers`."""
    program = Program(wanted, offers)
    torch.cuda._lazy_call(lambda: _expand_segments(program))
    optimizers.fuse(program)
    optimizers.use_eight_bits(program)
    release.release(program)
    activations.recompute(program)
    activations.offload(program)
    activations.autocast(program)
    if SHARD in wanted or not wanted:  # it searches the whole heap for the models
        sharding.shard(program)


def _expand_segments(program: Program) -> None:
    setting = expandable_setting() if torch.cuda.get_allocator_backend() == "native" else None
    if setting and program.offer(EXPANDABLE_SEGMENTS, f"export {setting}"):
        set_allocator_settings(setting.partition("=")[2])
