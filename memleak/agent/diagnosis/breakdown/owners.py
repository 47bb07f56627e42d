"""Finds the program's modules and optimizers, names them, and says which storages are theirs."""

import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer

from memleak.agent.probes.tensors import is_tensor, storages_of, tensor_links

# What torch.compile, checkpoint_wrapper and FSDP call the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_MOST_NESTING = 3


class Owned(NamedTuple):
    device: str
    address: int
    category: str
    module: str


def device_name(device: torch.device) -> str:
    return f"cuda:{device.index}" if device.type == "cuda" else device.type


def _members(module: Module, table: str) -> list[tuple[str, Any]]:
    """Read `_modules`, `_parameters` or `_buffers`, which a module that is half built does not have yet."""
    found = vars(module).get(table)
    return [(name, member) for name, member in (found.items() if found else ()) if member is not None]


def _storages(value: object, depth: int = 0) -> Iterator[torch.UntypedStorage]:
    """A DTensor or a quantised weight keeps its bytes in attributes, and optimizer state may be nested."""
    members: Iterable[object] = ()
    if is_tensor(value):
        yield from storages_of(value)  # type: ignore[arg-type]
        members = [member for member in vars(value).values() if is_tensor(member)]
    elif issubclass(type(value), dict):
        members = list(dict.values(value))  # type: ignore[arg-type]
    elif type(value) in (list, tuple):
        members = value  # type: ignore[assignment]
    for member in members if depth < _MOST_NESTING else ():
        yield from _storages(member, depth + 1)


class Owners:
    """Keeps none of them alive."""

    def __init__(self) -> None:
        self._modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self.names: dict[tuple[int, str], str] = {}  # by a module's `id` and class, and past its death

    def find(self, objects: list[Any]) -> None:
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, Module | Optimizer)}
        for thing in [thing for thing in objects if type(thing) in kinds]:
            if issubclass(type(thing), Module):
                self._modules[id(thing)] = thing
            else:
                self._optimizers[id(thing)] = thing

    def _named_modules(self, called: Collection[int]) -> dict[int, tuple[Module, str]]:
        """The modules of the largest model that ran go by their paths. Any other's start with its class."""
        modules = list(self._modules.values())
        children = {id(child) for module in modules for _, child in _members(module, "_modules")}
        trees = [list(_walk(module, "", set())) for module in modules if id(module) not in children]
        named: dict[int, tuple[Module, str]] = {}
        trees.sort(
            key=lambda tree: (
                not any(id(one) in called for one, _ in tree),
                -len(tree),
                type(tree[0][0]).__name__,
            )
        )
        for number, tree in enumerate(trees):
            root = [type(module).__name__ for module, path in tree if not path][-1]
            is_main = number == 0 or (root, len(tree)) == (type(trees[0][0][0]).__name__, len(trees[0]))
            for module, path in tree:
                name = path if path and is_main else f"{root}.{path}".rstrip(".")
                named.setdefault(id(module), (module, name))
        self.names |= {(key, type(module).__name__): name for key, (module, name) in named.items()}
        return named

    def census(self, called: Collection[int] = ()) -> Iterator[Owned]:
        """Yield the storages of optimizer state, gradients and parameters. Of two claims the later holds."""
        weights: dict[int, tuple[torch.Tensor, str]] = {}
        for module, name in self._named_modules(called).values():
            for _, tensor in (*_members(module, "_parameters"), *_members(module, "_buffers")):
                weights.setdefault(id(tensor), (tensor, name))
        claims: list[tuple[object, str, str]] = []
        for optimizer in list(self._optimizers.values()):
            for group in vars(optimizer).get("param_groups", ()):
                for tensor in group["params"]:
                    weights.setdefault(id(tensor), (tensor, ""))
            for tensor, state in list(vars(optimizer).get("state", {}).items()):
                claims.append((state, "optimizer", weights.get(id(tensor), (None, ""))[1]))
        real = [(tensor, name) for tensor, name in weights.values() if is_tensor(tensor)]
        claims += [(dict(tensor_links(tensor)).get(".grad"), "gradients", name) for tensor, name in real]
        claims += [(tensor, "parameters", name) for tensor, name in real]
        for value, category, name in claims:
            for storage in _storages(value):
                if storage.device.type in ("cpu", "cuda", "sim"):
                    yield Owned(device_name(storage.device), storage.data_ptr(), category, name)


def _walk(module: Module, path: str, seen: set[int]) -> Iterator[tuple[Module, str]]:
    """Yield a tree's modules with their paths, in which repeated layers share the index `*`."""
    seen.add(id(module))
    yield module, path
    children = _members(module, "_modules")
    numbered = Counter(type(child) for name, child in children if name.isdecimal())
    for name, child in children:
        is_layer = len(numbered) == 1 or (numbered[type(child)] > 1 and _members(child, "_modules"))
        part = "*" if name.isdecimal() and is_layer else "" if name in _WRAPPED else name
        if id(child) not in seen:
            yield from _walk(child, ".".join(filter(None, [path, part])), seen)
