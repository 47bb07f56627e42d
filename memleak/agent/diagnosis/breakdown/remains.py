"""What is alive as memory runs out, in a run that kept no journal. It has no lines."""

from collections import Counter
from typing import Any

from memleak.agent.diagnosis.breakdown.blocks import phase_outside_model
from memleak.agent.diagnosis.breakdown.owners import Owners
from memleak.agent.diagnosis.breakdown.views import Key, breakdown_of
from memleak.agent.probes.base import TensorProbe
from memleak.agent.probes.collector import all_objects
from memleak.agent.probes.tensors import is_node_type, is_tensor, node_links, storages_of, tensor_links
from memleak.model.breakdown import Breakdown
from memleak.system.stacks import Stack


def _in_graphs(objects: list[Any]) -> set[int]:
    """Return the addresses of the tensors that have a graph, and of those that a graph has saved."""
    pending = [thing for thing in objects if is_tensor(thing) and ".grad_fn" in dict(tensor_links(thing))]
    seen, addresses = {id(thing): thing for thing in pending}, set()
    while pending:
        thing = pending.pop()
        links = node_links(thing) if is_node_type(type(thing)) else []
        if is_tensor(thing):
            addresses |= {storage.data_ptr() for storage in storages_of(thing)}
            links = [link for link in tensor_links(thing) if link[0] == ".grad_fn"]
        fresh = {id(target): target for _, target in links if id(target) not in seen}
        seen |= fresh
        pending += fresh.values()
    return addresses


def phase_of(stack: Stack) -> str:
    if any(function == "_engine_run_backward" for _, _, function in stack):
        return "backward"
    return (
        "forward" if any(function == "_call_impl" for _, _, function in stack) else phase_outside_model(stack)
    )


def remains_of(probe: TensorProbe, stack: Stack) -> Breakdown:
    """Call at that moment, or while the exception holds its frames. `stack` is where it happened."""
    objects, owners = all_objects(), Owners()
    owners.find(objects)
    labels = dict.fromkeys(_in_graphs(objects), ("activations", ""))
    labels |= {one.address: (one.category, one.module) for one in owners.census()}
    sizes: Counter[Key] = Counter()
    for block in probe.blocks():
        category, module = labels.get(block.address, ("other", ""))
        sizes[category, module, None] += block.size
    return breakdown_of(sizes, phase_of(stack), "after-out-of-memory")
