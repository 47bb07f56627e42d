"""How much host memory is left, by the machine's measure and that of each control group around us."""

import contextlib
import functools
import os
import re
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")
# The limit, the usage, and the prefix of the statistics that include the groups below, by file system.
_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available_bytes(pid: int | None = None) -> int:
    """Return what this process can still take, or another, which may be in a group of its own."""
    available = int(psutil.virtual_memory().available)
    for kind, folder in _groups(Path(f"/proc/{pid}") if pid else _PROCESS):
        with contextlib.suppress(OSError, ValueError):  # it has no memory controller, or its limit is "max"
            available = min(available, _room(kind, folder))
    return max(available, 0)


def kills_so_far() -> int | None:
    """Return how many processes the kernel has killed for want of memory, if it tells."""
    with contextlib.suppress(OSError, IndexError):
        return int(re.findall(r"(?m)^oom_kill (\d+)", Path("/proc/vmstat").read_text())[0])
    return None


def _room(kind: str, folder: Path) -> int:
    limit_file, usage_file, prefix = _FILES[kind]
    limit, used = int((folder / limit_file).read_text()), int((folder / usage_file).read_text())
    statistics: dict[str, str] = {}
    with contextlib.suppress(OSError):  # gVisor has none
        statistics = dict(re.findall(r"(\w+) (\d+)", (folder / "memory.stat").read_text()))
    # Version 1 also tells the limit of the groups that are above a container's mount.
    limit = min(limit, int(statistics.get("hierarchical_memory_limit", limit)))
    cache = sum(int(statistics.get(f"{prefix}{name}", 0)) for name in ("active_file", "inactive_file"))
    return limit - used + cache  # the kernel drops cached files before it kills


@functools.lru_cache(maxsize=64)
def _groups(process: Path) -> list[tuple[str, Path]]:
    """Return the file system and folder of the process's memory group, and of each one above it."""
    try:
        memberships, mounts = (os.fsdecode((process / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except OSError:
        return []
    own = {}
    for controllers, path in re.findall(r"(?m)^\d+:([^:]*):(.*)", memberships):
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    groups = []
    for root, point, kind, options in re.findall(r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - (\S+) \S+ (\S+)", mounts):
        if kind in own and (kind == "cgroup2" or "memory" in options.split(",")):
            root, point = _unescaped(root), _unescaped(point)
            # A container may be told the host's name for its group, which is then the root of its mount.
            below = own[kind].relative_to(root) if own[kind].is_relative_to(root) else PurePosixPath()
            groups += [(kind, Path(point, part)) for part in (below, *below.parents)]
    return groups


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def private_bytes(process: psutil.Process) -> int:
    """Return the resident memory that is the process's alone."""
    memory = process.memory_info()
    if memory.rss and not memory.shared:  # gVisor always says 0, though mapped files are part of its RSS
        return sum(mapping.anonymous for mapping in process.memory_maps())
    return int(memory.rss - memory.shared)
