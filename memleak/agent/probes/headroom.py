"""Notices when a run's growth is about to take the machine down."""

import resource
import shutil
from collections.abc import Callable
from pathlib import Path

from memleak.agent.probes.sampler import Sampler
from memleak.analysis.review import LOOK_AHEAD
from memleak.model.units import format_bytes
from memleak.system.host_memory import available_bytes

MIB = 1024**2
_RESERVE = 256 * MIB
_NEGLIGIBLE = 32 * MIB  # a workload that has grown by less is not to blame for a full machine
# Steady growth of this size is not left to run for the full patience.
_PLENTY_BYTES, _PLENTY_STEPS = 2048 * MIB, 256
_MOST = {"process": 64, "thread": 1024}


class Headroom:
    """Compares the growth of memory, disk space and descriptors with what is left of them."""

    def __init__(self, sampler: Sampler, folder: Path | None, *, may_fill_gpus: bool = False) -> None:
        self._sampler, self._folder, self._may_fill_gpus = sampler, folder, may_fill_gpus
        self._first: dict[str, int] = {}
        self._previous: dict[str, int] = {}
        self.is_too_little = False  # enough to fail what is growing, though it could go on

    def _gain(self, name: str, used: int) -> tuple[int, int]:
        """Return the growth since the first look, and since the previous one."""
        recent = used - self._previous.get(name, used)
        self._previous[name] = used
        return used - self._first.setdefault(name, used), recent

    def danger(self) -> str | None:
        """Say what is about to run out, if anything."""
        sampler = self._sampler
        counters = sampler.host.read_levels()
        sampler.schedule.glance(sampler.step, counters)
        gpus = [one for one in sampler.usage.values() if one.probe.is_gpu and not self._may_fill_gpus]
        # Memory that is allocated but not yet touched is missing from RSS.
        tensors = sum(one.probe.host_bytes() for one in sampler.usage.values())
        usage: dict[str, tuple[int, Callable[[], int | None]]] = {}
        usage |= {"host memory": (max(counters["rss"], tensors), available_bytes)}
        usage |= {f"memory on {one.probe.device}": (one.live, one.probe.free_bytes) for one in gpus}
        if self._folder:
            disk = shutil.disk_usage(self._folder)
            usage["disk space"] = (disk.used, lambda: disk.free)
        self.is_too_little = False
        for name, (used, read_room) in usage.items():
            total, recent = self._gain(name, used)
            room = read_room() if total > _NEGLIGIBLE else None
            if room is None:
                continue
            if recent > 0 and room < _RESERVE + LOOK_AHEAD * recent:
                return f"{name} was about to run out ({format_bytes(room)} left)"
            is_plenty = total > room / 3 or (total > _PLENTY_BYTES and sampler.step >= _PLENTY_STEPS)
            self.is_too_little |= is_plenty and name != "disk space"
        for name, most in _MOST.items():
            self.is_too_little |= self._gain(name, counters[name])[0] > most
        descriptors, limit = counters["fd"], resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        recent = self._gain("fd", descriptors)[1]
        if limit > 0 and recent > 0 and descriptors + LOOK_AHEAD * recent > 0.9 * limit:
            return f"descriptors were about to run out ({descriptors:,} of {limit:,} open)"
        return None
