"""Chooses a device, and keeps the one probe that each device has."""

import functools
from importlib import import_module
from typing import cast

from memleak.agent.probes import cuda
from memleak.agent.probes.base import Kind, TensorProbe
from memleak.agent.probes.cpu import CountingProbe, HostTensorProbe
from memleak.agent.probes.tensors import existing_storages
from memleak.settings import DEVICE_KINDS
from memleak.system.errors import UsageError
from memleak.system.native.compiler import BuildError

_probes: dict[str, TensorProbe] = {}
_installed: list[HostTensorProbe] = []


@functools.cache
def kinds() -> dict[str, Kind]:
    return {name: cast(Kind, import_module(f"memleak.agent.probes.{name}")) for name in DEVICE_KINDS}


def cpu_probe(*, may_have_tensors: bool = True) -> HostTensorProbe:
    """Return the CPU's probe. Its first use installs it, and has the GPUs followed from their start."""
    if not _installed:
        _installed.append(_install(may_have_tensors))
    return _installed[0]


def is_installed() -> bool:
    return bool(_installed)


def uninstall() -> None:
    """Take the CPU's probe out of a process that goes on unmeasured."""
    _probes.pop("cpu", None)
    while _installed:
        _installed.pop().uninstall()


def allocations() -> int:
    """Return a count that rises whenever a tensor is allocated, on any device whose probe can tell."""
    return sum(probe.allocations() or 0 for probe in (cpu_probe(), *started_probes()))


def _install(may_have_tensors: bool) -> HostTensorProbe:
    try:
        probe: HostTensorProbe = CountingProbe()
        for storage in existing_storages() if may_have_tensors else ():
            probe.adopt(storage)
    except BuildError as error:
        from memleak.agent.probes.fallback import PythonProbe

        probe = PythonProbe(str(error))
    cuda.register()
    return probe


def resolve(device: str, *, needs_device: bool = False) -> str:
    """Turn a `--device` value into a name such as `cpu`, `sim` or `cuda:0`, without starting the device."""
    if device in ("auto", "cpu"):
        wanted = DEVICE_KINDS if needs_device else ("cuda",) if device == "auto" else ()
        device = next((name for name in wanted if not kinds()[name].unavailable_reason()), "cpu")
    if device == "cpu":
        return device
    kind = kinds()[device.partition(":")[0]]
    if reason := kind.unavailable_reason():
        raise UsageError(f"Cannot use {device}: {reason}")
    known = kind.devices()
    if ":" in device and device not in known:
        raise UsageError(f"Cannot use {device}: the last GPU is {max(sorted(known)[::-1], key=len)}.")
    return device if ":" in device else known[0]


def activate(device: str, *, needs_device: bool = False) -> str:
    """Resolve a device and make it usable, which may not be undone. It is for processes that memleak owns."""
    device = resolve(device, needs_device=needs_device)
    if device != "cpu":
        kinds()[device.partition(":")[0]].register()
    return device


def probe_for(device: str) -> TensorProbe:
    """Return the probe of a resolved device."""
    if device not in _probes:
        kind = device.partition(":")[0]
        _probes[device] = cpu_probe() if device == "cpu" else kinds()[kind].new_probe(device)
    return _probes[device]


def started_probes() -> list[TensorProbe]:
    """Return the probes of the devices besides the CPU that torch has started."""
    return [probe_for(device) for kind in kinds().values() if kind.is_started() for device in kind.devices()]


def probes_in_use() -> list[TensorProbe]:
    """Return the probes of the host and of every device that may hold tensors."""
    return [cpu_probe(), *(probe for probe in started_probes() if probe.is_in_use())]
