"""GPU memory as the driver sees it, which includes what torch's allocator does not hand out."""

import contextlib
import ctypes
import os
from typing import Any

import psutil

from memleak.model.results import Holder

_ROOT_PID_NAMESPACE = 0xEFFFFFFC  # fixed in the kernel
_process = ctypes.CDLL(None)


class DriverMemory:
    """NVML's view of one GPU. Its indices ignore CUDA_VISIBLE_DEVICES, so the GPU is found by UUID."""

    def __init__(self, uuid: object) -> None:
        import pynvml

        self._nvml = pynvml
        # The second is raised where a driver lacks a function. Older bindings do not have it.
        self._errors = (pynvml.NVMLError, getattr(pynvml, "NVMLLibraryMismatchError", pynvml.NVMLError))
        self._handle: Any = None
        self.problem: str | None = "This torch does not give the GPU's UUID."
        for prefix in ("GPU-", "MIG-") if uuid is not None else ():
            try:
                pynvml.nvmlInit()
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"{prefix}{uuid}")
            except pynvml.NVMLError as error:
                self.problem = f"NVML: {error}."
            else:
                self.problem = None
                break

    def outside_allocator(self, reserved: int) -> dict[str, int]:
        """Return `driver` if the bytes are surely this process's, `whole_gpu` if not, or nothing."""
        if self.problem:
            return {}
        with contextlib.suppress(*self._errors):
            own = self._own_bytes()
            if own is not None and own >= reserved:
                return {"driver": own - reserved}
        with contextlib.suppress(*self._errors):
            return {"whole_gpu": int(self._nvml.nvmlDeviceGetMemoryInfo(self._handle).used) - reserved}
        return {}

    def other_processes(self, reserved: int) -> list[Holder]:
        """Return what the other processes on the card hold, largest first."""
        processes: list[Any] = []
        for kind in () if self.problem else ("Compute", "Graphics"):
            with contextlib.suppress(*self._errors):
                processes += getattr(self._nvml, f"nvmlDeviceGet{kind}RunningProcesses")(self._handle)
        sizes = {one.pid: int(one.usedGpuMemory) for one in processes if one.usedGpuMemory}
        are_ours = os.getpid() in sizes and (_sees_host_pids() or all(map(psutil.pid_exists, sizes)))
        # Under the host's PIDs, this process is the smallest that has room for all its segments.
        large = (pid for pid, size in sizes.items() if size >= reserved)
        sizes.pop(os.getpid() if are_ours else min(large, key=sizes.__getitem__, default=0), None)
        others = [
            Holder(_describe(pid) if are_ours else f"process {pid}", size) for pid, size in sizes.items()
        ]
        return sorted(others, key=lambda one: -one.bytes)

    def _own_bytes(self) -> int | None:
        processes = self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
        own = [process.usedGpuMemory for process in processes if process.pid == os.getpid()]
        # In a container the driver may list the host's PIDs, where ours belongs to someone else.
        pids_are_ours = _sees_host_pids() or all(psutil.pid_exists(process.pid) for process in processes)
        return int(own[0]) if len(own) == 1 and own[0] is not None and pids_are_ours else None


def managed_bytes(index: int) -> int | None:
    """Return the managed memory that was allocated on a GPU. Only the emulated driver can tell."""
    read = getattr(_process, "memleak_emulator_managed_bytes", None)
    if read is None:
        return None
    read.restype = ctypes.c_size_t
    return int(read(index))


def _describe(pid: int) -> str:
    """The arguments are left out, since another's command line may hold a secret."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        script = next(
            (os.path.basename(word) for word in process.cmdline()[1:2] if word.endswith(".py")), None
        )
        return f"{script or process.name()} (process {pid})"
    return f"process {pid}"


def _sees_host_pids() -> bool:
    try:
        return os.stat("/proc/self/ns/pid").st_ino == _ROOT_PID_NAMESPACE
    except OSError:
        return False
