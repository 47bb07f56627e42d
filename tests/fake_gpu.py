"""A stand-in for CUDA's caching allocator, installed beneath torch's own Python wrappers.

Keys follow `c10/core/CachingDeviceAllocator.h` and `torch/csrc/cuda/Module.cpp`, not the docstrings.
"""

import itertools
import sys
import types
import weakref
from collections import defaultdict, deque

import pynvml
import torch

from memleak.probes import cuda, devices
from memleak.stacks import stack_of

MIB = 2**20
STATS = (
    "allocation segment active inactive_split "
    "allocated_bytes reserved_bytes active_bytes inactive_split_bytes requested_bytes"
)
FILLED_BY_ASYNC = ("allocated_bytes", "active_bytes", "reserved_bytes")


class Memory:
    """A block on the stand-in GPU, freed when this is."""


class FakeGpu:
    def __init__(self, patch, *, devices_present=2):
        self.is_initialised = False
        self.is_bad_fork = False
        self.backend = "native"
        self.is_caching = True
        self.is_pluggable = False
        self.history = None  # the arguments of the recording that is on
        self.history_calls = 0
        self.retries = self.reads = self.resets = self.pinned = 0
        self.outside = 0  # bytes that only the driver sees
        self.processes = None  # what NVML lists, or None for no driver
        self.contexts = set()
        self._stats = defaultdict(lambda: {"current": 0, "peak": 0, "allocated": 0, "freed": 0})
        self._blocks, self._traces = {}, defaultdict(deque)
        self._addresses, self._clock = itertools.count(1 << 40, 1 << 32), itertools.count(1)
        self._count = devices_present
        self._install(patch)

    def change(self, device, name, amount):
        stat = self._stats[device, name]
        stat["current"] += amount
        stat["peak"] = max(stat["peak"], stat["current"])
        stat["allocated" if amount > 0 else "freed"] += abs(amount)

    def allocate(self, size, device=0, *, frames=None):
        self.is_initialised = True
        self.contexts.add(device)
        memory = Memory()
        if self.is_caching:
            rounded, address = -(-size // 512) * 512, next(self._addresses)
            self._count_block(device, size, rounded, 1)
            lacking = (
                self._stats[device, "allocated_bytes"]["current"]
                - self._stats[device, "reserved_bytes"]["current"]
            )
            self.change(device, "reserved_bytes", max(0, -(-lacking // (2 * MIB)) * 2 * MIB))
            stack = stack_of(sys._getframe(1)) if frames is None else frames
            recorded = (
                [{"filename": f, "line": n, "name": name} for f, n, name in stack] if self.history else []
            )
            self._blocks[address] = (device, size, rounded, recorded)
            self._log(device, "alloc", address, size, recorded)
            weakref.finalize(memory, self._free, address)
        return memory

    def _free(self, address):
        device, size, rounded, _ = self._blocks.pop(address)
        self._count_block(device, size, rounded, -1)
        self._log(device, "free_requested", address, size, [])
        self._log(device, "free_completed", address, size, [])

    def _count_block(self, device, size, rounded, sign):
        for name, amount in {
            "allocation": 1,
            "active": 1,
            "allocated_bytes": rounded,
            "active_bytes": rounded,
            "requested_bytes": size,
        }.items():
            self.change(device, name, sign * amount)

    def _log(self, device, action, address, size, frames):
        if self.history:
            entry = {
                "action": action,
                "addr": address,
                "size": size,
                "stream": 0,
                "time_us": next(self._clock),
            }
            self._traces[device].append(entry | {"frames": frames})
            if len(self._traces[device]) > self.history["max_entries"]:
                self._traces[device].popleft()

    def _memory_stats(self, device):
        self.reads += 1
        if self.is_pluggable:
            raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")
        zero = dict.fromkeys(("current", "peak", "allocated", "freed"), 0)
        stats = {"num_alloc_retries": self.retries, "num_ooms": 0}
        for name in STATS.split():
            stat = dict(self._stats[device, name])
            if self.backend != "native":
                stat = stat | {"allocated": 0, "freed": 0} if name in FILLED_BY_ASYNC else zero
            stats[name] = {"all": stat, "small_pool": zero, "large_pool": zero}
        return stats

    def _reset_peaks(self, device):
        assert self.is_initialised and not self.is_pluggable
        self.resets += 1
        for name in STATS.split():
            self._stats[device, name]["peak"] = self._stats[device, name]["current"]

    def _record_history(self, enabled, context, stacks, max_entries, *rest):
        assert self.backend == "native" and not self.is_pluggable
        self.history_calls += 1
        self.history = enabled and {"stacks": stacks, "max_entries": max_entries}
        if not enabled:
            self._traces.clear()

    def _snapshot(self, *pool):
        assert self.backend == "native" and not self.is_pluggable
        segments = [
            {
                "device": device,
                "address": address,
                "total_size": rounded,
                "blocks": [
                    {
                        "address": address,
                        "size": rounded,
                        "requested_size": size,
                        "state": "active_allocated",
                        "frames": frames,
                    }
                ],
            }
            for address, (device, size, rounded, frames) in self._blocks.items()
        ]
        return {"segments": segments, "device_traces": [list(self._traces[i]) for i in range(self._count)]}

    def _nvml_init(self):
        if self.processes is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    def used_by_driver(self):
        return 500 * MIB + self._stats[0, "reserved_bytes"]["current"] + self.outside

    def _install(self, patch):
        bindings = {
            "_cuda_memoryStats": self._memory_stats,
            "_cuda_resetPeakMemoryStats": self._reset_peaks,
            "_cuda_getAllocatorBackend": lambda: self.backend,
            "_cuda_cudaCachingAllocator_is_enabled": lambda: self.is_caching,
            "_cuda_hasPrimaryContext": lambda index: index in self.contexts,
            "_cuda_isHistoryEnabled": lambda: bool(self.history),
            "_cuda_record_memory_history": self._record_history,
            "_cuda_memorySnapshot": self._snapshot,
            "_cuda_hostMemoryStats": lambda: {
                "active_bytes": {"current": self.pinned},
                "allocated_bytes": {"current": 64 * MIB},
            },
        }
        for name, function in bindings.items():
            patch.setattr(torch._C, name, function, raising=False)
        for name, function in {
            "is_available": lambda: True,
            "is_initialized": lambda: self.is_initialised and not self.is_bad_fork,
            "init": lambda: setattr(self, "is_initialised", True),
            "_is_in_bad_fork": lambda: self.is_bad_fork,
            "device_count": lambda: self._count,
            "current_device": lambda: 0,
            "mem_get_info": lambda index: (8192 * MIB - self.used_by_driver(), 8192 * MIB),
            "get_device_properties": lambda index: types.SimpleNamespace(uuid=f"uuid-{index}"),
        }.items():
            patch.setattr(torch.cuda, name, function)
        patch.setattr(torch.cuda.memory, "is_initialized", torch.cuda.is_initialized)
        patch.setattr(pynvml, "nvmlInit", self._nvml_init)
        patch.setattr(
            pynvml, "nvmlDeviceGetHandleByUUID", {f"GPU-uuid-{i}": i for i in range(self._count)}.__getitem__
        )
        patch.setattr(
            pynvml,
            "nvmlDeviceGetMemoryInfo",
            lambda handle: types.SimpleNamespace(used=self.used_by_driver()),
        )
        patch.setattr(
            pynvml,
            "nvmlDeviceGetComputeRunningProcesses",
            lambda handle: [
                types.SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in self.processes()
            ],
        )
        patch.setattr(devices, "_probes", {"cpu": devices.cpu_probe()})
        patch.setattr(cuda, "_recording_for", set())
