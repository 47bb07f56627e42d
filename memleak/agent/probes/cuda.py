"""Tensor bytes on a GPU, from the caching allocator. Reading them needs no synchronisation."""

import contextlib
import functools
import mmap
import os
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch

from memleak.agent.probes.base import Ages, Counters, TensorProbe
from memleak.agent.probes.cuda_events import AllocatorEvents
from memleak.agent.probes.cuda_history import history, is_native, take_snapshot
from memleak.agent.probes.cuda_pools import PrivatePools
from memleak.agent.probes.nvml import DriverMemory, managed_bytes
from memleak.model.results import Holder
from memleak.snapshots.contents import Snapshot
from memleak.system.files import replacing
from memleak.system.native.compiler import BuildError
from memleak.system.stacks import Block, Stack

_C: Any = torch._C
_events: AllocatorEvents | None = None
_why_no_events: str | None = None
is_started = torch.cuda.is_initialized


def unavailable_reason() -> str | None:
    cause = "finds no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
    advice = "Try --gpu h100 for an emulated one, or --device cpu or sim."
    return None if torch.cuda.is_available() else f"torch {torch.__version__} {cause}. {advice}"


def devices() -> list[str]:
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return [f"cuda:{index}" for index in sorted(range(torch.cuda.device_count()), key=current.__ne__)]


def new_probe(device: str) -> TensorProbe:
    return CudaProbe(int(device.partition(":")[2]))


@functools.cache
def register() -> None:
    """Follow the allocator from the moment that CUDA starts, without starting it."""
    if torch.backends.cuda.is_built():
        torch.cuda._lazy_call(_attach)


def _attach() -> None:
    global _events, _why_no_events
    try:
        _events = AllocatorEvents() if is_native() else None
    except BuildError as error:
        _why_no_events = str(error)
    except Exception as error:  # it would be raised into the program, from its first use of CUDA
        _why_no_events = f"the internals of torch {torch.__version__} differ ({error!r})"
    history.start_if_wanted()


def has_events() -> bool:
    return _events is not None


def report_to(observer: object) -> None:
    """Have a C function called for each of the allocator's events, from now or from when CUDA starts."""
    register()
    if torch.backends.cuda.is_built():
        torch.cuda._lazy_call(lambda: _events.report_to(observer) if _events else None)


def _current(stats: dict[str, Any], name: str, field: str = "current") -> int:
    return int(stats[name]["all"][field]) if name in stats else 0


class CudaProbe(TensorProbe):
    name = "cuda"
    is_gpu = tracing_grows_heap = True
    BLIND = "CUDA's caching allocator is switched off, so allocations bypass its counters."

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self.device = f"cuda:{index}"
        self._pools = PrivatePools(index)
        self._refusal: str | None = None
        self._backend: str | None = None
        self._peak_traced_since = 0
        self._backward_stacks: dict[int, Stack] = {}
        register()

    @property
    def keeps_own_peak(self) -> bool:
        return _events is not None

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
                reported = f"The {self._backend} allocator reports only allocated and reserved bytes"
                missed = "block counts, fragmentation and allocation sites were not measured"
                self.caveat = f"{reported}, so {missed}, and workspaces count as tensors."
            elif _why_no_events:
                effect = "Workspaces, and freed blocks that another stream still uses, count as tensors."
                cause = f"Only the statistics of {self.device} were read, because {_why_no_events}."
                self.caveat = f"{cause} {effect}"
        return stats

    def _take_reading(self, reset_peak: bool) -> Counters:
        if _is_caching_off():
            self.blind_readings += 1
        if _events:
            return _events.totals(self.index, reset_peak)[:3]
        stats = self._stats()
        # Requested bytes are free of rounding and unsplit remainders, so they equal those on the CPU.
        counter = "requested_bytes" if self._backend == "native" else "allocated_bytes"
        if reset_peak and stats:
            torch.cuda.reset_peak_memory_stats(self.index)
        return _current(stats, counter), _current(stats, counter, "peak"), _current(stats, "allocation")

    def end_step(self) -> Ages | None:
        return _events.end_step(self.index) if _events else None

    def oldest_since(self, first: int) -> int:
        return _events.oldest_since(self.index, first) if _events else 0

    def allocations(self) -> int | None:
        if _events:
            return _events.totals(self.index).allocations
        stats = self._stats()
        return None if stats and self._backend != "native" else _current(stats, "allocation", "allocated")

    def freed_bytes(self) -> int:
        if _events:
            return _events.totals(self.index).freed
        stats = self._stats()
        if self._backend == "native":
            return _current(stats, "requested_bytes", "freed")
        return -_current(stats, "allocated_bytes")

    def other_counters(self) -> dict[str, int]:
        stats = self._stats()
        reserved = _current(stats, "reserved_bytes")
        counters = {"allocated": _current(stats, "allocated_bytes"), "reserved": reserved} if stats else {}
        if _events and stats:
            _events.update_workspace_sizes()
            counters["workspace"] = _events.totals(self.index).workspace
        if stats and self._backend == "native":
            counters |= {name: _current(stats, f"{name}_bytes") for name in ("active", "inactive_split")}
            counters |= {"retries": int(stats["num_alloc_retries"]), "ooms": int(stats["num_ooms"])}
            pools = self._pools.read(stats)
            counters |= {"private_pool": pools.reserved, "private_idle": pools.idle}
            counters["inactive_split"] -= pools.inactive_split
        if self.is_in_use():
            counters |= self._driver.outside_allocator(reserved)
            if (managed := managed_bytes(self.index)) is not None:
                counters["managed"] = managed
        return counters

    @functools.cached_property
    def _driver(self) -> DriverMemory:
        return DriverMemory(getattr(torch.cuda.get_device_properties(self.index), "uuid", None))

    def other_processes(self) -> list[Holder]:
        return self._driver.other_processes(_current(self._stats(), "reserved_bytes"))

    def room(self) -> tuple[int, int, int]:
        """Return what the allocator has reserved, what is unused between its blocks, and what it may add."""
        stats, (free, total) = self._stats(), torch.cuda.mem_get_info(self.index)
        reserved = _current(stats, "reserved_bytes")
        idle = self._pools.read(stats).idle if self._backend == "native" else 0  # which only a graph can use
        with contextlib.suppress(RuntimeError, AttributeError):  # not every torch and backend has a limit
            free = min(free, int(total * torch.cuda.get_per_process_memory_fraction(self.index)) - reserved)
        return reserved, reserved - _current(stats, "allocated_bytes") - idle, max(0, free)

    def other_metrics(self) -> dict[str, int]:
        stats = self._stats()
        gaps = ["inactive_split_bytes"] if self._backend == "native" else []
        metrics = {
            name: _current(stats, name) for name in ("allocated_bytes", "reserved_bytes", *gaps) if stats
        }
        if _events and stats:
            metrics["workspace_bytes"] = _events.totals(self.index).most_workspace
        if stats and self._backend == "native" and (pools := self._pools.read(stats).reserved):
            metrics["private_pool_bytes"] = pools
        if managed := managed_bytes(self.index):
            metrics["managed_bytes"] = managed
        return metrics

    def is_in_use(self) -> bool:
        if not torch.cuda.is_initialized():
            return False
        if _events and not _is_caching_off():
            totals = _events.totals(self.index)
            return bool(totals.allocations or totals.blocks or totals.workspace)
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
            return self.BLIND
        if not self.is_in_use():
            return f"The workload never used {self.device}, so nothing was measured there."
        return None

    @property
    def gpu(self) -> str | None:
        return str(torch.cuda.get_device_name(self.index)) if torch.cuda.is_initialized() else None

    def _has_history(self) -> bool:
        return bool(self._stats()) and self._backend == "native"

    def _set_tracing(self, on: bool) -> None:
        self._peak_traced_since, self._backward_stacks = 0, {}
        (history.acquire if on else history.release)()

    def _snapshot(self) -> Snapshot:
        if not self._has_history():
            return Snapshot({"segments": []})
        data = _events.without_workspaces(take_snapshot(), self.index) if _events else take_snapshot()
        return Snapshot(data, self._backward_stacks)

    def blocks(self) -> list[Block]:
        return self._snapshot().live_blocks(self.index)

    def bytes_at_peak(self) -> dict[Stack, int]:
        snapshot = self._snapshot()
        since, self._peak_traced_since = self._peak_traced_since, snapshot.latest_time(self.index)
        totals = snapshot.bytes_at_peak(self.index, since)
        self._backward_stacks = snapshot.backward_stacks(self.index)  # only the history has them
        return totals

    def save_snapshot(self, path: Path) -> bool:
        if self._has_history():
            with replacing(path) as temporary:
                temporary.write_bytes(pickle.dumps(take_snapshot()))
        return self._has_history()


def _is_caching_off() -> bool:
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") not in ("", "0"):
        return True
    # Older versions of torch let only C++ ask.
    is_caching = getattr(_C, "_cuda_cudaCachingAllocator_is_enabled", lambda: True)
    return not (_events.is_caching() if _events else is_caching())


class Pinned(NamedTuple):
    """Pinned host memory."""

    used: int
    mapped: int  # at most
    blocks: int | None  # in use


def pinned_memory() -> Pinned | None:
    """Return None where this torch does not report it."""
    read = getattr(torch.cuda, "host_memory_stats_as_nested_dict", None)
    stats = read() if read else {}
    kinds = ("active", "allocated") if "active_bytes" in stats else ("allocated", "reserved")
    names = [f"{kind}_bytes" for kind in kinds]
    if not all(name in stats for name in names):
        return None
    used, held = (int(stats[name]["current"]) for name in names)
    blocks = int(stats.get("num_host_alloc", 0)) - int(stats.get("num_host_free", 0))
    requests = stats.get("active_requests") or stats.get("allocation")
    # From torch 2.8 to 2.11, the counts in use miss frees. A small block is mapped as a whole page.
    in_use = min(int(requests["current"]), blocks) if requests else None
    return Pinned(min(used, held), held + blocks * mmap.PAGESIZE, in_use)
