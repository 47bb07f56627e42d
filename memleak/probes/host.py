"""Counters of the process: heaps, shared memory, descriptors, threads and children."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import psutil

from memleak.devices.cuda import pinned_bytes
from memleak.probes.collector import Collector
from memleak.probes.heap import native_heap_reader, python_heap_reader

_SHARED_MAPPING = re.compile(rb"(?m)^(\w+)-(\w+) ...s \S+ \S+ \S+ +/(dev/shm/|dev/zero|memfd:|SYSV)")
_MEMORY_TOTALS = Path("/proc/self/smaps_rollup")
_RESIDENT_SHARED = re.compile(rb"RssShmem:\s*(\d+)")


class HostProbe:
    """Readers by series name. `heaps` has those that memleak's own work moves too."""

    def __init__(self) -> None:
        process = self._process = psutil.Process()
        self._shared = (b"0", 0)
        self.heaps: dict[str, Callable[[], int]] = {"python": python_heap_reader()}
        if native := native_heap_reader():
            self.heaps["native"] = native
        if Collector.has_inherited and _MEMORY_TOTALS.exists():
            self.heaps["copied"] = _copied_bytes
        self.readers: dict[str, Callable[[], int]] = {
            "rss": lambda: process.memory_info().rss,
            "fd": process.num_fds,
            "thread": process.num_threads,
            "process": self._children,
            "shared": self._shared_bytes,
        }

    def read(self) -> dict[str, int]:
        """Return all but the heaps, which this very call would disturb."""
        counters = {name: read() for name, read in self.readers.items()}
        if (pinned := pinned_bytes()) is not None:
            counters["pinned"] = pinned[0]
        return counters

    def _children(self) -> int:
        try:  # a microsecond, where listing them takes milliseconds
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return 0
        return len(self._process.children(recursive=True))

    def _shared_bytes(self) -> int:
        """Mapped, not resident: a ring buffer that is slowly touched for the first time is no leak."""
        found = _RESIDENT_SHARED.search(Path("/proc/self/status").read_bytes())
        resident = found[1] if found else b"0"
        if resident != self._shared[0]:  # the list of mappings is too slow to read every time
            spans = _SHARED_MAPPING.findall(Path("/proc/self/maps").read_bytes())
            sizes = [(int(end, 16) - int(start, 16), file) for start, end, file in spans]
            # Pinned memory is mapped from /dev/zero too, and has a series of its own.
            _, pinned = pinned_bytes() or (0, 0)
            pinned = min(pinned, sum(size for size, file in sizes if file == b"dev/zero"))
            self._shared = (resident, sum(size for size, _ in sizes) - pinned)
        return self._shared[1]


def _copied_bytes() -> int:
    """Return a level that rises with each inherited page that a forked process no longer shares.

    New memory raises both of the counters that it is made of, and a copied page only the first.
    """
    sizes = dict(re.findall(rb"(\w+): +(\d+)", _MEMORY_TOTALS.read_bytes()))
    return 1024 * (int(sizes[b"Private_Dirty"]) - int(sizes[b"Anonymous"]))
