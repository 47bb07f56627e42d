"""What a result says that only the measured process can know, such as its probe and its blind spots."""

from dataclasses import replace

import torch

from memleak.agent.probes.base import TensorProbe
from memleak.agent.probes.sampler import Sampler
from memleak.model.results import UNDECIDED, Result
from memleak.model.units import format_bytes
from memleak.system.host_memory import available_bytes


def draft_for(name: str, probe: TensorProbe) -> Result:
    """Return a draft that says where it was measured, and under which conditions."""
    draft = Result(name, UNDECIDED, device=probe.device, probe=probe.name, gpu=probe.gpu)
    capability = torch.backends.cpu.get_cpu_capability()
    return replace(draft, threads=torch.get_num_threads(), cpu_capability=capability)


def facts_of(name: str, sampler: Sampler, device: str) -> tuple[Result, list[str]]:
    """Return a draft for the judged device, and why its counters cannot be trusted, if so."""
    probe = sampler.usage[device].probe
    metrics, notes, doubts = probe.other_metrics() | sampler.recorded, list[str](), list[str]()
    if pools := metrics.get("private_pool_bytes"):
        held = f"Private pools, of CUDA graphs or a MemPool, hold {format_bytes(pools)}"
        notes.append(f"{held}. Replaying a graph moves no counter, so the peaks leave that out.")
    for other, usage in sampler.usage.items():
        if other == device or not usage.probe.is_gpu or usage.was_used:
            doubts += filter(None, [usage.meter.blind_spot()])
            notes.extend(filter(None, [usage.probe.caveat]))
        elif device == "cpu":
            notes.append(f"The workload never used {other}, so it was judged on the CPU.")
    if "native" not in sampler.host.heaps:
        notes.append("The native heap was not measured: that needs jemalloc, tcmalloc or glibc 2.33.")
    return replace(draft_for(name, probe), metrics=metrics, notes=notes), doubts


def room_of(sampler: Sampler) -> dict[str, int]:
    """Return the bytes that growth may still take on the host, and on each device beside a step's own."""
    room = {"host": available_bytes()}
    for device, usage in sampler.usage.items():
        if (free := usage.probe.free_bytes() if usage.probe.is_gpu else room["host"]) is not None:
            room[device] = max(0, free - usage.headroom_needed)
    return room
