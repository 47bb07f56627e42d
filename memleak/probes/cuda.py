"""Tensor bytes on a GPU, from the caching allocator's statistics. Reading them needs no synchronisation."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch

from memleak.files import replacing
from memleak.probes.base import Reading, TensorProbe
from memleak.probes.nvml import DriverMemory
from memleak.snapshots.reading import Snapshot
from memleak.stacks import Block, Stack

HISTORY_ENTRIES = 50_000  # each takes host memory, and torch's default is unbounded
_C: Any = torch._C
_recording_for: set[int] = set()  # history is switched for all devices at once


def _current(stats: dict[str, Any], name: str, field: str = "current") -> int:
    return int(stats[name]["all"][field]) if name in stats else 0


class CudaProbe(TensorProbe):
    name = "cuda"
    tracing_grows_heap = True

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self.device = f"cuda:{index}"
        self._driver: DriverMemory | None = None
        self._refusal: str | None = None
        self._backend: str | None = None
        self._highest_allocated = 0
        self._peak_traced_since = 0

    def _stats(self) -> dict[str, Any]:
        """Empty until CUDA is initialised, in a forked child, and under a pluggable allocator."""
        if self._refusal:
            return {}
        try:
            stats: dict[str, Any] = torch.cuda.memory_stats_as_nested_dict(self.index)
        except RuntimeError as error:
            self._refusal = str(error).partition("\n")[0]
            return {}
        if stats and self._backend is None:
            self._backend = torch.cuda.get_allocator_backend()
            if self._backend != "native":
                self.caveat = (
                    f"The {self._backend} allocator reports only allocated and reserved bytes, "
                    "so block counts, fragmentation and allocation sites were not measured."
                )
        return stats

    def _take_reading(self, reset_peak: bool) -> Reading:
        stats = self._stats()
        if not stats:
            return Reading(0, 0, 0)
        # Requested bytes are free of rounding and unsplit remainders, so they equal those on the CPU.
        counter = "requested_bytes" if self._backend == "native" else "allocated_bytes"
        self._highest_allocated = max(self._highest_allocated, _current(stats, "allocated_bytes", "peak"))
        if reset_peak:
            torch.cuda.reset_peak_memory_stats(self.index)
        return Reading(
            _current(stats, counter), _current(stats, counter, "peak"), _current(stats, "allocation")
        )

    def freed_bytes(self) -> int:
        stats = self._stats()
        if self._backend == "native":
            return _current(stats, "requested_bytes", "freed")
        return -_current(stats, "allocated_bytes")

    def other_counters(self) -> dict[str, int]:
        stats = self._stats()
        reserved = _current(stats, "reserved_bytes")
        counters = {"allocated": _current(stats, "allocated_bytes"), "reserved": reserved} if stats else {}
        if stats and self._backend == "native":
            counters |= {
                "active": _current(stats, "active_bytes"),
                "inactive_split": _current(stats, "inactive_split_bytes"),
                # Reserved bytes that not even the busiest moment needed, which plain cache does not raise.
                "stranded": max(0, reserved - self._highest_allocated),
                "retries": int(stats["num_alloc_retries"]),
                "ooms": int(stats["num_ooms"]),
            }
        if self.is_in_use():
            if self._driver is None:
                self._driver = DriverMemory(
                    getattr(torch.cuda.get_device_properties(self.index), "uuid", None)
                )
            counters |= self._driver.outside_allocator(reserved)
        return counters

    def other_metrics(self) -> dict[str, int]:
        stats = self._stats()
        names = ["allocated_bytes", "reserved_bytes"]
        if self._backend == "native":
            names.append("inactive_split_bytes")
        return {name: _current(stats, name) for name in names if stats}

    def is_in_use(self) -> bool:
        if not torch.cuda.is_initialized():
            return False
        stats = self._stats()
        if self._refusal or _is_caching_off():  # the counters cannot tell
            return bool(_C._cuda_hasPrimaryContext(self.index))
        return _current(stats, "reserved_bytes", "peak") > 0 or _current(stats, "allocation", "allocated") > 0

    def free_bytes(self) -> int | None:
        if not self.is_in_use():  # asking would create a context
            return None
        stats = self._stats()
        cached = _current(stats, "reserved_bytes") - _current(stats, "allocated_bytes")
        return int(torch.cuda.mem_get_info(self.index)[0]) + cached

    def blind_spot(self) -> str | None:
        if torch.cuda._is_in_bad_fork():
            return "CUDA cannot be used in a forked child. Start the process with spawn."
        if not torch.cuda.is_initialized():
            return f"CUDA was never initialised, so nothing was measured on {self.device}."
        self._stats()
        if self._refusal:
            return f"The allocator of {self.device} keeps no statistics: {self._refusal}"
        if _is_caching_off():
            return "CUDA's caching allocator is switched off, so allocations bypass its counters."
        if not self.is_in_use():
            return f"The workload never used {self.device}, so nothing was measured there."
        return None

    def _has_history(self) -> bool:
        return bool(self._stats()) and self._backend == "native"

    def _set_tracing(self, on: bool) -> None:
        if on:
            torch.cuda.init()
            is_users_own = not _recording_for and self._has_history() and _is_recording()
            if self._has_history() and not is_users_own:
                if not _recording_for:
                    # C++ frames would take seconds to symbolise in every snapshot.
                    torch.cuda.memory._record_memory_history(
                        "all", context="alloc", stacks="python", max_entries=HISTORY_ENTRIES
                    )
                _recording_for.add(self.index)
            self._peak_traced_since = 0
        elif self.index in _recording_for:
            _recording_for.remove(self.index)
            if not _recording_for:
                torch.cuda.memory._record_memory_history(None)

    def _snapshot(self) -> Snapshot:
        return Snapshot(torch.cuda.memory._snapshot() if self._has_history() else {"segments": []})

    def blocks(self) -> list[Block]:
        return self._snapshot().live_blocks(self.index)

    def bytes_at_peak(self) -> dict[Stack, int]:
        snapshot = self._snapshot()
        since, self._peak_traced_since = self._peak_traced_since, snapshot.latest_time(self.index)
        return snapshot.bytes_at_peak(self.index, since)

    def save_snapshot(self, path: Path) -> bool:
        """Write what PyTorch's memory viewer opens. Return whether the allocator had one to give."""
        if self._has_history():
            with replacing(path) as temporary:
                temporary.write_bytes(pickle.dumps(torch.cuda.memory._snapshot()))
        return self._has_history()


def _is_caching_off() -> bool:
    is_enabled = getattr(_C, "_cuda_cudaCachingAllocator_is_enabled", lambda: True)
    return os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") not in ("", "0") or not is_enabled()


def _is_recording() -> bool:
    if hasattr(_C, "_cuda_isHistoryEnabled"):
        return bool(_C._cuda_isHistoryEnabled())
    return any(torch.cuda.memory._snapshot()["device_traces"])


def pinned_bytes() -> int | None:
    """Return the pinned host memory in use, where this torch reports it."""
    read = getattr(torch.cuda, "host_memory_stats_as_nested_dict", None)
    stats = read() if read else {}
    # Where `active_bytes` exists, `allocated_bytes` includes the cache.
    counter = stats.get("active_bytes") or stats.get("allocated_bytes")
    return int(counter["current"]) if counter else None
