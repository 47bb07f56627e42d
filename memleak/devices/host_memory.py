"""How much host memory is left, by the machine's measure and the container's."""

import contextlib
import re
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def available_bytes() -> int:
    available = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or its limit is "max"
        room = int((_CGROUP / "memory.max").read_text()) - int((_CGROUP / "memory.current").read_text())
        cache = re.findall(r"^(?:in)?active_file (\d+)", (_CGROUP / "memory.stat").read_text(), re.MULTILINE)
        available = min(available, room + sum(map(int, cache)))
    return available
