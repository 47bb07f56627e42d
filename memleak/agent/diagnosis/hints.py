"""The next move, read from what a retainer path passes through."""

import re
import types
from itertools import pairwise
from typing import Any

import torch

from memleak.agent.diagnosis.paths import LRU_CACHE, Path, is_keyed_by_id, length_of
from memleak.agent.diagnosis.walk import is_array
from memleak.agent.probes.tensors import is_node_type, is_tensor, storages_of, tensor_links
from memleak.model.units import format_bytes

DETACH = "A tensor is kept with its autograd graph attached. Keep tensor.detach() or tensor.item() instead."
CALLBACK = "Something such as atexit keeps this function and all that it closes over. Register it only once."
NODE_HOOK = (
    "A hook on a grad_fn refers to that node's own output. This cycle through C++ is never collected. "
    "Give the hook only a detached tensor, or call remove() on its handle."
)
CREATE_GRAPH = (
    "backward(create_graph=True) gives each gradient a graph, and ties the leaf to it. "
    "Use torch.autograd.grad(), or set .grad to None after each step."
)
HANDLES = "These objects can hold tensors that Python cannot see. Delete them after use."
CPP_ONLY = (
    "Look for a C++ cache or graph that outlives the step: autocast switched on without its context manager, "
    "TorchScript traces and their constants, or an extension."
)
_HOOK_TABLE = re.compile(r"\._(\w+_)?hooks\w*$")


def hint_for(path: Path, known: dict[int, Any], *, count_grows: bool = True) -> str | None:
    """`known` holds the objects seen so far by address."""
    # What merely leads to the longest collection is not the cause.
    lengths = [length_of(thing) or 0 for thing in path.things]
    start = max(0, lengths.index(max(lengths)) - 1) if max(lengths) > 1 else 0
    things, labels = path.things[start:], path.labels[start:]
    kinds = [type(thing) for thing in things]
    owners = (type(owner) for owner, label in zip(things, labels, strict=False) if _HOOK_TABLE.match(label))
    if any(issubclass(kind, torch.nn.Module | torch.Tensor | torch.optim.Optimizer) for kind in owners):
        return "A hook is registered again and again. Register it once, or keep its handle and call remove()."
    if types.TracebackType in kinds:
        return (
            "A stored exception holds its traceback and all of its local variables. Store str(error) instead."
        )
    if LRU_CACHE in kinds:
        advice = "Cache per instance, or set maxsize."
        return f"functools' cache keeps every argument, self included, and every result. {advice}"
    if any(is_keyed_by_id(thing, known) for thing in things):
        advice = "Remove entries after use, or use weak references as keys."
        return f"This table is keyed by id(), which differs for each new object or view. {advice}"
    if (".grad", ".grad_fn") in pairwise(path.labels):
        return CREATE_GRAPH
    if any(map(is_node_type, kinds)):
        return DETACH
    if ".param_groups" in labels and any(issubclass(kind, torch.optim.Optimizer) for kind in kinds):
        return "The optimizer keeps every parameter it was given. Remove the group, or use a new optimizer."
    if hint := _slice_hint(things):
        return hint
    if any(map(is_array, things[:-1])):
        return "An array from .numpy() shares its tensor's storage. Drop it when done, or keep a summary."
    if not count_grows and is_tensor(things[-1]):
        return "The number of tensors is constant, but this one keeps growing. Reset it, or cap its length."
    if is_tensor(things[-1]) and ".grad_fn" in dict(tensor_links(things[-1])):
        advice = "Store tensor.item() instead, or store tensor.detach() and limit how many you keep."
        return f"Each of these tensors also keeps its autograd graph. {advice}"
    if path.bound:
        return "This collection has a size limit, but it is too high. Lower it, or keep only a summary."
    cure = "drop its oldest keys" if path.is_cache else "bound it with deque(maxlen=...)"
    advice = f"Clear it, {cure}, or keep only a summary."
    return f"Nothing empties this collection. {advice}" if path.has_collection else None


def _slice_hint(things: list[Any]) -> str | None:
    view = next(filter(is_tensor, things), None)
    for storage in [] if view is None else storages_of(view):
        with torch._C.DisableTorchFunction():
            size = torch.Tensor.numel(view) * torch.Tensor.element_size(view)  # type: ignore[arg-type]
        if 2 * size <= storage.nbytes() and len(things) > 1:
            part, whole = format_bytes(size), format_bytes(storage.nbytes())
            advice = "Store slice.clone() instead, and limit how many you keep."
            return f"A slice of {part} keeps its whole storage of {whole} alive. {advice}"
    return None


def hint_for_loop(loop: Path) -> str:
    if all(issubclass(type(thing), (type, tuple)) for thing in loop.things):
        return "Every class refers to itself. Define it once, outside the function, and pass it the data."
    if ".grad" in loop.labels:
        return CREATE_GRAPH
    for thing, label in zip(loop.things, loop.labels, strict=False):
        if issubclass(type(thing), torch.autograd.function.FunctionCtx):
            if label == "saved":
                return "A custom Function saves a view of its own output. Save the output itself, or a clone."
            if label.startswith("."):
                advice = "Use ctx.save_for_backward(), or keep a detached tensor."
                return f"ctx{label} leads back to the Function's own output. {advice}"
    return "Break the reference cycle when the step ends, or use a weakref."
