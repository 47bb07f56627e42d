"""GPU memory as the driver sees it, which includes what torch's allocator does not hand out."""

import contextlib
import ctypes
import os
from typing import Any

import psutil

_ROOT_PID_NAMESPACE = 0xEFFFFFFC  # fixed in the kernel
_process = ctypes.CDLL(None)


class DriverMemory:
    """NVML's view of one GPU. Its indices ignore CUDA_VISIBLE_DEVICES, so the GPU is found by UUID."""

    def __init__(self, uuid: object) -> None:
        import pynvml

        self._nvml = pynvml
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
        with contextlib.suppress(self._nvml.NVMLError):
            own = self._own_bytes()
            if own is not None and own >= reserved:
                return {"driver": own - reserved}
        with contextlib.suppress(self._nvml.NVMLError):
            return {"whole_gpu": int(self._nvml.nvmlDeviceGetMemoryInfo(self._handle).used) - reserved}
        return {}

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


def _sees_host_pids() -> bool:
    try:
        return os.stat("/proc/self/ns/pid").st_ino == _ROOT_PID_NAMESPACE
    except OSError:
        return False
