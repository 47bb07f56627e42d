"""Exact tensor bytes on each GPU, from the caching allocator's events."""

import ctypes
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from memleak.agent.probes.base import Ages
from memleak.agent.probes.cuda_history import take_snapshot
from memleak.agent.probes.tensors import existing_storages
from memleak.system.native.cache import declare, load_library
from memleak.system.native.installation import installed_torch

_SOURCE = Path(__file__).with_suffix(".cpp")
_KIB, _MIB = 1024, 1024**2
# torch's defaults: cuBLAS before Hopper, cuBLAS since, and cuBLASLt.
_DEFAULT_WORKSPACES = (8 * _MIB + 128 * _KIB, 32 * _MIB, _MIB)


class Totals(NamedTuple):
    live: int
    peak: int  # since it was last reset
    blocks: int
    allocations: int  # ever made
    freed: int  # bytes, ever
    workspace: int
    most_workspace: int


class AllocatorEvents:
    """The counters of cuda_events.cpp. Create one, once CUDA has started on the native allocator."""

    def __init__(self) -> None:
        self._library = library = load_library(_SOURCE, compiler_flags)
        number = ctypes.c_int64
        declare(library, ["is_caching"])
        declare(library, ["add_workspace_size"], number)
        declare(library, ["adopt"], number, number, number, number)
        declare(library, ["read"], number, number, ctypes.c_void_p)
        declare(library, ["end_step"], number, ctypes.c_void_p)
        declare(library, ["is_workspace", "was_workspace", "oldest_since"], number, number)
        self._totals = (number * len(Totals._fields))()
        self._ages = (number * 3)()
        self._sizes: set[int] = set()
        self.update_workspace_sizes()
        segments = take_snapshot()["segments"] if torch.cuda.is_initialized() else []
        library.memleak_attach()
        self._adopt(segments)

    def _adopt(self, segments: list[dict[str, Any]]) -> None:
        """An older block is taken for a workspace if it has the size of one, and no tensor lies in it."""
        tensors = {storage.data_ptr() for storage in existing_storages("cuda")} if segments else set()
        for segment in segments:
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    address, size = block["address"], block["requested_size"]
                    is_workspace = size in self._sizes and address not in tensors
                    self._library.memleak_adopt(segment["device"], address, size, is_workspace)

    def update_workspace_sizes(self) -> None:
        """Take up the sizes that the environment or the program has chosen."""
        pairs = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
        sizes = {*_DEFAULT_WORKSPACES, sum(int(size) * int(count) for size, count in pairs) * _KIB}
        if (chosen := os.environ.get("CUBLASLT_WORKSPACE_SIZE", "")).isdecimal():
            sizes.add(int(chosen) * _KIB)
        for getter in ("_cuda_getCublasWorkspaceSize", "_cuda_getCublasLtWorkspaceSize"):
            sizes.add(getattr(torch._C, getter, int)())
        for size in sizes - self._sizes:
            self._sizes.add(size)
            self._library.memleak_add_workspace_size(size)

    def totals(self, device: int, reset_peak: bool = False) -> Totals:
        self._library.memleak_read(device, reset_peak, self._totals)
        return Totals(*self._totals)

    def end_step(self, device: int) -> Ages:
        self._library.memleak_end_step(device, self._ages)
        return self._ages[0], self._ages[1], self._ages[2]

    def oldest_since(self, device: int, first: int) -> int:
        return int(self._library.memleak_oldest_since(device, first))

    def report_to(self, observer: object) -> None:
        self._library.memleak_report_to(observer)

    def is_caching(self) -> bool:
        return bool(self._library.memleak_is_caching())

    def without_workspaces(self, snapshot: dict[str, Any], device: int) -> dict[str, Any]:
        """Take the workspaces of a device out of a snapshot that was just taken."""
        for segment in snapshot["segments"]:
            for block in segment["blocks"] if segment["device"] == device else ():
                is_candidate = block["requested_size"] in self._sizes
                if is_candidate and self._library.memleak_is_workspace(device, block["address"]):
                    block["state"] = "workspace"
        if device < len(traces := snapshot["device_traces"]):
            age = sum(entry["action"] == "alloc" and entry["size"] in self._sizes for entry in traces[device])
            kept, workspaces = [], set()
            for entry in traces[device]:
                if entry["action"] == "alloc":
                    workspaces.discard(entry["addr"])
                    age -= entry["size"] in self._sizes
                    if entry["size"] in self._sizes and self._library.memleak_was_workspace(device, age):
                        workspaces.add(entry["addr"])
                if entry.get("addr") not in workspaces:
                    kept.append(entry)
            traces[device] = kept
        return snapshot


def compiler_flags() -> list[str]:
    installation = installed_torch()
    headers = [f"-I{folder}" for folder in installation.cuda_headers()]
    return [*installation.flags("c10", "c10_cuda"), *headers, "-ldl"]
