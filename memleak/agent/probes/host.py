"""Counters of the process: heaps, shared memory, descriptors, threads and children."""

import contextlib
import mmap
import os
import re
import resource
import sys
from array import array
from collections.abc import Callable
from pathlib import Path

import psutil

from memleak.agent.probes.collector import Collector
from memleak.agent.probes.cuda import pinned_memory
from memleak.agent.probes.heap import native_heap_reader, python_heap_reader
from memleak.emulator.launch import current_emulation

_SHARED_MAPPING = re.compile(rb"(?m)^(\w+)-(\w+) ...s \S+ \S+ \S+ +/(dev/shm/|dev/zero|memfd:|SYSV)")
_MEMORY_TOTALS = Path("/proc/self/smaps_rollup")
_STATUS = re.compile(rb"\n(VmRSS|RssShmem|Threads):\s*(\d+)")


class HostProbe:
    """Readers by series name. `heaps` has those that memleak's own work moves too."""

    def __init__(self) -> None:
        self._shared = (0, 0)  # resident KiB, and mapped bytes
        self.heaps: dict[str, Callable[[], int]] = {"python": python_heap_reader()}
        if native := native_heap_reader():
            self.heaps["native"] = native
        # gVisor does not tell mapped files apart, and an emulated card's memory is the process's own.
        if b"RssShmem" in _status() and not current_emulation():
            self.heaps["resident"] = _anonymous_bytes
        if Collector.has_inherited and _MEMORY_TOTALS.exists():
            self.heaps["copied"] = _CopiedBytes()
        self.readers: dict[str, Callable[[], int]] = {
            "fd": lambda: len(os.listdir("/proc/self/fd")),
            "thread": lambda: _status()[b"Threads"],
            "process": _count_children,
            "shared": lambda: self._shared_bytes(_status().get(b"RssShmem")),
        }

    def read_levels(self, status: dict[bytes, int] | None = None) -> dict[str, int]:
        """Return those that can run out."""
        status = status or _status()
        counters = {"rss": 1024 * status[b"VmRSS"], "thread": status[b"Threads"]}
        return counters | {"fd": self.readers["fd"](), "process": _count_children()}

    def read(self) -> dict[str, int]:
        """Return all but the heaps, which this very call would disturb."""
        status, pinned = _status(), pinned_memory()
        counters = self.read_levels(status) | {"shared": self._shared_bytes(status.get(b"RssShmem"))}
        if pinned:
            counters["pinned"] = pinned.used
            counters |= {} if pinned.blocks is None else {"pinned_blocks": pinned.blocks}
        return counters

    def _shared_bytes(self, resident: int | None) -> int:
        """Mapped, not resident: a ring buffer that is slowly touched for the first time is no leak."""
        # The list of mappings is slow to read, but gVisor has no resident figure to show a change by.
        if resident != self._shared[0]:
            spans = _SHARED_MAPPING.findall(Path("/proc/self/maps").read_bytes())
            sizes = [(int(end, 16) - int(start, 16), file) for start, end, file in spans]
            # Pinned memory is mapped from /dev/zero too, and has a series of its own.
            memory = pinned_memory()
            pinned = min(
                memory.mapped if memory else 0, sum(size for size, file in sizes if file == b"dev/zero")
            )
            self._shared = (resident or 0, sum(size for size, _ in sizes) - pinned)
        return self._shared[1]


def _read(path: str) -> bytes:
    """A file object would make twice as many system calls."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 16384)
    finally:
        os.close(descriptor)


def _status() -> dict[bytes, int]:
    return {name: int(value) for name, value in _STATUS.findall(_read("/proc/self/status"))}


def _anonymous_bytes() -> int:
    """Return the resident memory that the kernel cannot drop, as it can that of a mapped file."""
    _, resident, shared, *_ = _read("/proc/self/statm").split()
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def _count_children() -> int:
    """Count the processes that this one started, itself or through multiprocessing's fork server.

    What a child starts in turn, as torch.compile's pool does, comes by that child's clock, not by the steps.
    """
    try:  # a microsecond, where listing them takes milliseconds
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return 0
    children = psutil.Process().children()
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    for child in [one for one in children if server and one.pid == server._forkserver_pid]:
        with contextlib.suppress(psutil.NoSuchProcess):
            children += child.children()
    return len(children)


class _CopiedBytes:
    """A level that rises with each inherited page that a forked process copies.

    New memory raises both of the counters that it is made of, and a page that is no longer shared only the
    first. Such a page may be the parent's doing, so no more count than this process has had page faults.
    """

    def __init__(self) -> None:
        self._state = array("q", [0, 0, 0])  # the level, the last reading, and the faults by then

    def __call__(self) -> int:
        sizes = dict(re.findall(rb"(\w+): +(\d+)", _MEMORY_TOTALS.read_bytes()))
        reading = 1024 * (int(sizes[b"Private_Dirty"]) - int(sizes[b"Anonymous"]))
        faults, (level, last, earlier) = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, self._state
        level = level + min(reading - last, (faults - earlier) * mmap.PAGESIZE) if earlier else reading
        self._state[:] = array("q", [level, reading, faults])
        return level
