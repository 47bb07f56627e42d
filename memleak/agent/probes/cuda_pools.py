"""The private pools of CUDA graphs and of `MemPool`, whose memory nothing else can use."""

import inspect
from typing import Any

import torch

from memleak.snapshots.contents import PoolBytes, Snapshot


class PrivatePools:
    """Reads one GPU's pools. That takes a snapshot, so it is done only where there may be one."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._latest = PoolBytes()
        self._segments_made = 0
        is_light = "include_traces" in inspect.signature(torch.cuda.memory_snapshot).parameters
        self._options = {"include_traces": False} if is_light else {}

    def read(self, stats: dict[str, Any]) -> PoolBytes:
        """`stats` are the allocator's statistics, of which older versions of torch have none by pool."""
        segments_made = stats["reserved_bytes"]["all"]["allocated"]
        by_pool = stats.get("reserved_bytes_by_private_pools")
        may_be_new = segments_made != self._segments_made if by_pool is None else bool(by_pool)
        if may_be_new or self._latest.reserved:
            segments = torch.cuda.memory_snapshot(**self._options)
            self._latest = Snapshot({"segments": segments}).private_pools(self._index)
        self._segments_made = segments_made
        return self._latest
