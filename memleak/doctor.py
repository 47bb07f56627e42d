"""Proves each probe on an allocation of known size. It registers `sim`, so it needs a process of its own."""

import mmap
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from memleak.agent.probes import registry
from memleak.agent.probes.base import Meter, TensorProbe
from memleak.agent.probes.cuda_history import is_native
from memleak.agent.probes.host import HostProbe
from memleak.emulator.labels import omissions_so_far, with_emulation
from memleak.emulator.launch import current_emulation
from memleak.model.results import UNDECIDED, Result, decide
from memleak.model.units import format_exact_bytes

_ELEMENTS = 300_001  # no multiple of any block size, so that rounding would show
_MIB = 1024**2


def examine_machine() -> Iterator[Result]:
    earlier = omissions_so_far()
    for result in _examine_all():
        yield with_emulation(result, earlier)
        earlier = omissions_so_far()


def _examine_all() -> Iterator[Result]:
    yield _guarded("tensors", _prove_tensors, "cpu")
    yield from _examine_host()
    for name, kind in registry.kinds().items():
        if reason := kind.unavailable_reason():
            yield Result(f"tensors on {name}", "skipped", reason=reason)
            continue
        kind.register()  # no sooner, since sim changes which accelerator torch believes it has
        for device in kind.devices():
            yield _guarded("tensors", _prove_tensors, device)
            if registry.probe_for(device).is_gpu:
                yield _guarded("driver memory", _prove_driver, device)
                if current_emulation() and device == kind.devices()[0]:
                    yield _guarded("values", _prove_values, device)


def _guarded(what: str, prove: Callable[[str, TensorProbe], Result], device: str) -> Result:
    name = f"{what} on {device}"
    try:
        return prove(name, registry.probe_for(device))
    except Exception as error:
        return Result(name, "error", reason=f"The check raised {type(error).__name__}: {error}")


def _verdict(name: str, problem: str | None, **fields: Any) -> Result:
    return decide(Result(name, UNDECIDED, **fields), doubt=problem)


def _prove_tensors(name: str, probe: TensorProbe) -> Result:
    with registry.cpu_probe().listening():
        torch.empty(1, device=probe.device)  # one-time set-up
        probe.start_tracing()
        try:
            meter = Meter(probe)
            tensor = torch.empty(_ELEMENTS, dtype=torch.float32, device=probe.device)
            size, held = tensor.nbytes, meter.read().live - meter.start.live
            is_traced = any(frame[0] == __file__ for stack in probe.bytes_by_stack() for frame in stack)
            del tensor
            left = meter.read().live - meter.start.live
        finally:
            probe.stop_tracing()
    problem = probe.blind_spot()
    is_limited = probe.is_gpu and not is_native()  # it rounds, and keeps no history
    if not problem and (left or not size <= held <= size + _MIB * is_limited):
        problem = f"A tensor of {size:,} B read as {held:,} B, and as {left:,} B once it was freed."
    elif not problem and not is_traced and not is_limited:
        problem = "The tensor was counted, but the line that allocated it was not found."
    seen = f"The {probe.name} probe saw {held:,} B of {size:,} B allocated and freed."
    notes, metrics = [seen, *filter(None, [probe.caveat])], {"peak_bytes": held}
    return _verdict(name, problem, device=probe.device, probe=probe.name, metrics=metrics, notes=notes)


def _prove_values(name: str, probe: TensorProbe) -> Result:
    """The emulator must compute what the CPU does, unless it was told to compute nothing."""
    emulation = current_emulation()
    if emulation and emulation.values == "none":
        return Result(name, "skipped", device=probe.device, reason="--values none computes nothing.")
    matrix = torch.arange(64.0).reshape(8, 8)
    on_card = matrix.to(probe.device)
    is_right = torch.equal((on_card @ on_card).cpu(), matrix @ matrix)
    return _verdict(name, None if is_right else "A product differs from the CPU's.", device=probe.device)


def _prove_driver(name: str, probe: TensorProbe) -> Result:
    """Memory that torch reserves must show in NVML's total."""
    torch.cuda.empty_cache()
    before = probe.other_counters()
    counter = next((counter for counter in ("driver", "whole_gpu") if counter in before), None)
    if counter is None:
        return Result(name, "skipped", device=probe.device, reason="NVML does not report this GPU's memory.")
    tensor = torch.zeros(64 * _MIB, dtype=torch.uint8, device=probe.device)
    after = probe.other_counters()
    seen = sum(after.get(part, 0) - before.get(part, 0) for part in (counter, "reserved"))
    problem = None if seen >= tensor.nbytes else f"NVML saw {format_exact_bytes(seen)} of 64 MiB."
    note = "NVML cannot identify this process, so growth there is only noted."
    return _verdict(name, problem, device=probe.device, notes=[] if counter == "driver" else [note])


@contextmanager
def _thread() -> Iterator[None]:
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    yield
    done.set()
    thread.join()


@contextmanager
def _shared_memory() -> Iterator[None]:
    with mmap.mmap(-1, _MIB) as pages:
        pages.write(bytes(_MIB))
        yield


def _examine_host() -> Iterator[Result]:
    host = HostProbe()
    readers = host.heaps | host.readers
    waiting_child = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    trials: dict[str, tuple[str, int, Callable[[], AbstractContextManager[Any]]]] = {
        "python": ("Python objects", 300_000, lambda: nullcontext([x + 0.5 for x in range(10_000)])),
        "native": ("native heap", _MIB - 4096, lambda: nullcontext(bytearray(_MIB))),
        "shared": ("shared memory", _MIB, _shared_memory),
        "fd": ("descriptors", 1, lambda: open(os.devnull)),  # noqa: SIM115
        "thread": ("threads", 1, _thread),
        "process": ("child processes", 1, lambda: subprocess.Popen(waiting_child, stdin=subprocess.PIPE)),
    }
    for series, (name, least, allocate) in trials.items():
        if series not in readers:
            yield Result(name, "skipped", device="host", reason="This system does not report it.")
            continue
        before = readers[series]()
        with allocate() as _kept:
            seen = readers[series]() - before
        del _kept
        problem = None if seen >= least else f"The counter rose by {seen:,}, not by {least:,}."
        yield _verdict(name, problem, device="host")
