"""Who holds this process's tensors now."""

import os
import sys
from collections.abc import Iterable
from dataclasses import replace

from memleak.agent.diagnosis.holders import find_holders
from memleak.agent.facts import draft_for
from memleak.agent.probes import registry
from memleak.agent.probes.base import TensorProbe
from memleak.agent.probes.tensors import existing_storages
from memleak.emulator.labels import omissions_so_far, with_emulation
from memleak.model.results import HOLDERS, UNDECIDED, Result, Table, decide
from memleak.system.garbage import collector_paused
from memleak.system.threads import others_held

_UNNAMED = "no variable: C++ code, a running call, or garbage that has not been collected yet"
Sizes = dict[int, int]  # of blocks, by address


def live_blocks(probes: Iterable[TensorProbe]) -> list[tuple[Result, Sizes]]:
    """Return a draft and the blocks of each device, with the GPU that holds the most in front."""
    found = [(one, {block.address: block.size for block in one.blocks()}) for one in probes]
    found.sort(key=lambda pair: (pair[0].is_gpu and bool(pair[1]), sum(pair[1].values())), reverse=True)
    return [(draft_for(HOLDERS, probe), sizes) for probe, sizes in found]


def holders_of(draft: Result, sizes: Sizes, *, is_running: bool = False) -> Result:
    """In a program that `is_running`, no garbage has been collected first."""
    if draft.device == "cpu":  # mapped, shared and borrowed memory does not come from torch's allocator
        sizes = sizes | {storage.data_ptr(): storage.nbytes() for storage in existing_storages()}
    found = find_holders(sizes, unnamed=_UNNAMED if is_running else None).holders if sizes else []
    title = "Live bytes by holder" + f" on {draft.device}" * is_running
    table = Table(title, ["holder", "live_bytes"], [[one.path, one.bytes] for one in found])
    draft = replace(draft, holders=found, tables=[table], metrics={"resident_bytes": sum(sizes.values())})
    return with_emulation(decide(draft), omissions_so_far())


def holders_on_each_device() -> list[Result]:
    """Call it on a thread of memleak's. A process that is not measured keeps its own CPU allocator."""
    with others_held(), collector_paused():
        if registry.is_installed():
            devices = live_blocks(registry.probes_in_use())
        else:
            devices = live_blocks(one for one in registry.started_probes() if one.is_in_use())
            devices.append((Result(HOLDERS, UNDECIDED, device="cpu"), {}))
        found = [
            holders_of(one, sizes, is_running=True) for one, sizes in devices if sizes or one.device == "cpu"
        ]
    script = "".join(getattr(sys, "argv", [])[:1]) or "python"
    return [
        replace(found[0], notes=[*found[0].notes, f"This is {script} (process {os.getpid()})."]),
        *found[1:],
    ]
