"""What a tensor or an autograd node holds on to, found without running any of the user's code."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any, TypeVar

import torch

from memleak.agent.probes.collector import Collector, unfrozen_objects
from memleak.system.threads import wait_for_autograd

T = TypeVar("T")
_BASE: Any = torch._C.TensorBase
_FUNCTION_CONTEXT: Any = torch._C._FunctionBase
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_has_modes = torch._C._is_torch_function_mode_enabled
_BACKWARD_SECONDS = 5
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}


def cached_by_type(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=8192)(function)


def is_tensor(thing: object) -> bool:
    """`isinstance` would read `__class__`, which lazy proxies answer by importing or raising."""
    return issubclass(type(thing), torch.Tensor)


@cached_by_type
def is_node_type(kind: type) -> bool:
    if issubclass(kind, _FUNCTION_CONTEXT) or getattr(torch._C._functions, kind.__name__, None) is kind:
        return True
    return kind.__name__ == "CppFunction" and "next_functions" in vars(kind)


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """Return the storages with real memory behind a tensor. Wrappers and meta tensors have none."""
    try:  # the usual case, of which a heap may have a million
        if (
            type(tensor) in _PLAIN
            and not _has_modes()
            and tensor.layout is torch.strided
            and not tensor.is_meta
        ):
            return [storage] if (storage := _BASE.untyped_storage(tensor)).data_ptr() else []
    except RuntimeError:
        return []
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        try:
            parts = [getattr(_BASE, name)(tensor) for name in _SPARSE_PARTS.get(tensor.layout, ())]
            storages = [_BASE.untyped_storage(part) for part in parts or [tensor]]
            return [s for s in storages if s.device.type != "meta" and s.data_ptr()]
        except RuntimeError:
            return []


class _Graphs:
    """Another thread may be freeing saved tensors or gradients without the GIL, so this waits for that."""

    given_up_at = -math.inf  # on a pass that takes long, so that not each node waits for it

    @classmethod
    def are_at_rest(cls) -> bool:
        if torch._C._current_graph_task_id() >= 0:  # the pass waits for this very thread
            return True
        patience = _BACKWARD_SECONDS * (time.monotonic() - cls.given_up_at > 10 * _BACKWARD_SECONDS)
        is_over = wait_for_autograd(patience)
        if patience and not is_over:
            cls.given_up_at = time.monotonic()
        return is_over


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return _BASE.grad.__get__(tensor) if _Graphs.are_at_rest() else None


def tensor_links(tensor: torch.Tensor) -> list[tuple[str, Any]]:
    """Return the references that a tensor keeps in C++, where the garbage collector cannot see them."""
    try:  # the usual case, in which no backward pass sets anything
        if type(tensor) is torch.Tensor and not (_has_modes() or tensor.requires_grad):
            base, grad = tensor._base, tensor.grad
            return [("._base", base)] * (base is not None) + [(".grad", grad)] * (grad is not None)
    except RuntimeError:
        return []
    links: list[tuple[str, Any]] = []
    # torch raises for an undefined tensor, and for a view whose base was changed in place.
    with torch._C.DisableTorchFunction(), contextlib.suppress(RuntimeError):
        links.append(("._base", _BASE._base.__get__(tensor)))
        node = _BASE.grad_fn.__get__(tensor)
        links.append((".grad_fn", node))
        if node is None or _BASE.retains_grad.__get__(tensor):
            links.append((".grad", gradient_of(tensor)))
    return [(label, target) for label, target in links if target is not None]


@cached_by_type
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def node_links(node: Any) -> list[tuple[str, Any]]:
    """Return the nodes, saved values and leaf that an autograd node keeps alive."""
    links: list[tuple[str, Any]] = []
    if not _Graphs.are_at_rest():
        return links
    with contextlib.suppress(RuntimeError):  # the context of a custom Function can outlive its node
        links += [("next", following) for following, _ in node.next_functions]
    if type(node).__name__ == "AccumulateGrad":
        links.append((".variable", node.variable))
    for name in _saved_names(type(node)):
        with contextlib.suppress(RuntimeError):  # already released by backward()
            saved = getattr(node, name)
            items = saved if isinstance(saved, tuple) else (saved,)
            values = [getattr(item, "data", None) for item in items]
            if not hasattr(torch._C._autograd.SavedTensor, "data"):
                values = _unpacked(node, name)
            links += [("saved", value) for value in values]
    return [(label, target) for label, target in links if target is not None]


def _unpacked(node: Any, raw_name: str) -> list[Any]:
    """Older torch shows a saved value only by unpacking it."""
    value = getattr(node, "saved_tensors" if raw_name == "_raw_saved_tensors" else raw_name[4:], None)
    return list(value) if isinstance(value, tuple) else [value]


def _subclasses(base: type) -> list[type]:
    children: list[type] = type.__subclasses__(base)
    return [base, *(below for child in children for below in _subclasses(child))]


def existing_storages(kind: str = "cpu") -> Iterator[torch.UntypedStorage]:
    """Yield the storages that exist on one kind of device, with those of gradients and saved activations."""
    kinds = (torch.Tensor, torch.UntypedStorage)
    Collector.thaw()
    objects = unfrozen_objects()
    wanted = {id(one) for base in kinds for one in _subclasses(base)}  # far quicker than asking each object
    pending: list[Any] = [*compress(objects, map(wanted.__contains__, map(id, map(type, objects))))]
    del objects
    seen = dict(zip(map(id, pending), pending, strict=True))
    while pending:
        thing = pending.pop()
        links: list[tuple[str, Any]] = []
        storages = []
        if is_tensor(thing):
            storages, links = storages_of(thing), tensor_links(thing)
        elif is_node_type(type(thing)):
            links = node_links(thing)
        elif type(thing) is torch.UntypedStorage and thing.device.type == kind:
            with contextlib.suppress(RuntimeError):  # the placeholder of a wrapper subclass
                storages = [thing] if thing.data_ptr() else []
        for storage in storages:
            if storage.device.type == kind:
                yield storage
        for _, target in links:
            if id(target) not in seen:
                seen[id(target)] = target
                pending.append(target)
