"""`memleak.compact`: the same state, without the bytes that none of its tensors reaches."""

import copy
import gc
import types
import warnings
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from memleak.checkpoints.contents import View
from memleak.checkpoints.footprint import Footprint, footprint_of, reached_bytes
from memleak.checkpoints.packing import PackedPart, plan_blocks
from memleak.checkpoints.transfer import copy_bytes
from memleak.model.units import format_bytes
from memleak.settings import Settings
from memleak.system.errors import UsageError

State = TypeVar("State")
_Memo = dict[int, Any]  # as `deepcopy` keeps it
_Homes = dict[int, "_Home"]

_STORAGES = (torch.UntypedStorage, torch.TypedStorage)
_VIEW_REBUILDERS = ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor")
_PACKED_DTYPES = (torch.quint4x2, torch.quint2x4)
_SCALARS = (str, bytes, int, float, bool, type(None))
_CONTAINERS = (dict, list, tuple, set, deque)
# Saved by name or not at all, so what they refer to is no part of the state.
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.FrameType)


def compact(obj: State, device: torch.device | str | None = None) -> State:
    """Return `obj` without the storage that its tensors do not reach, to be passed to `torch.save`.

    Values, dtypes, containers, metadata, ties and overlaps are kept, and `obj` is left as it is. The
    tensors of the result are on `device`, or where they were, and nothing temporary is made on the
    device that they leave. A tensor that has no bloat and need not move is shared with `obj`, not copied.
    """
    target = None if device is None else _resolve(device)
    graph = _Graph(obj)
    memo = graph.shared_objects()
    homes = _rehouse(graph, target, memo)
    for recipe in graph.recipes.values():
        _rebuild(recipe, graph, homes, target, memo)
    for recipe in graph.recipes.values():  # last, since attributes can refer back to their tensor
        if recipe.state:
            _set_state(memo[id(recipe.tensor)], copy.deepcopy(recipe.state, memo))
    torch._utils._validate_loaded_sparse_tensors()  # until then, torch keeps each one that it rebuilt
    return copy.deepcopy(obj, memo)


def _resolve(device: torch.device | str) -> torch.device:
    """Return the device as tensors report it, so that "cuda" is "cuda:0" and "cpu:0" is "cpu"."""
    try:
        resolved = torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"Cannot compact to the device {device!r}: {cause}") from None
    if resolved.type == "meta":
        raise UsageError("Cannot compact to the device 'meta': it keeps no values.")
    return resolved


def _untyped(storage: Any) -> torch.UntypedStorage:
    untyped: torch.UntypedStorage = getattr(storage, "_untyped_storage", storage)
    return untyped


@dataclass
class _Recipe:
    """How `torch.load` would build a tensor. It covers every layout and subclass that can be saved."""

    tensor: torch.Tensor
    function: Any
    args: tuple[Any, ...]
    subclass: type | None = None
    state: Any = None
    view: View | None = None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Recipe":
        function, args, *rest = tensor.__reduce_ex__(2)
        recipe = cls(tensor, function, tuple(args), state=rest[0] if rest else None)
        if function is torch._tensor._rebuild_from_type_v2:
            recipe.function, recipe.subclass, recipe.args, recipe.state = args
        elif function is torch._utils._rebuild_parameter_with_state:
            recipe.function = torch._utils._rebuild_parameter
            recipe.args, recipe.state = recipe.args[:3], args[3]
        if recipe.name in _VIEW_REBUILDERS and tensor.dtype not in _PACKED_DTYPES:
            offset, shape, strides = recipe.args[1:4]
            recipe.view = View(offset, shape, strides, tensor.element_size())
        return recipe

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    @property
    def parts(self) -> tuple[Any, ...]:
        """The arguments that may hold tensors and storages, other than the storage that `view` is of."""
        return self.args[4:] if self.view else self.args


class _Graph:
    """Every object that a state refers to."""

    def __init__(self, root: Any) -> None:
        self.objects: dict[int, Any] = {id(root): root}
        self.recipes: dict[int, _Recipe] = {}
        self.storages: list[Any] = []  # those that are held themselves, and so are reached whole
        self.holders: dict[int, list[int]] = defaultdict(list)
        pending = [root]
        while pending:
            node = pending.pop()
            for child in self._children(node):
                if type(child) not in _SCALARS:
                    self.holders[id(child)].append(id(node))
                    if id(child) not in self.objects:
                        self.objects[id(child)] = child
                        pending.append(child)

    def _children(self, node: Any) -> list[Any]:
        kind = type(node)  # not isinstance, which proxies can answer by running code
        if issubclass(kind, torch.Tensor):
            recipe = self.recipes[id(node)] = _Recipe.of(node)
            return [*recipe.parts, recipe.state]
        if issubclass(kind, _STORAGES):
            self.storages.append(node)
        return [] if issubclass(kind, _STORAGES + _CODE) else gc.get_referents(node)

    def recipes_in(self, recipe: _Recipe) -> list[_Recipe]:
        """Return the recipes of the tensors that this one is made from."""
        found, seen, pending = [], set(), list(recipe.parts)
        while pending:
            node = pending.pop()
            if id(node) in self.recipes:
                found.append(self.recipes[id(node)])
            elif id(node) not in seen and not issubclass(type(node), _STORAGES + _CODE):
                seen.add(id(node))
                pending += gc.get_referents(node)
        return found

    def shared_objects(self) -> _Memo:
        """Return a memo that keeps `deepcopy` from copying arrays and other objects that hold no tensor."""
        holding = {*self.recipes, *map(id, self.storages)}
        pending = list(holding)
        while pending:
            fresh = set(self.holders[pending.pop()]) - holding
            holding |= fresh
            pending += fresh
        others = (node for key, node in self.objects.items() if key not in holding)
        return {id(node): node for node in others if not issubclass(type(node), _CONTAINERS)}


@dataclass
class _Home:
    """One storage, and where each of its views goes. Views that are not listed stay."""

    storage: torch.UntypedStorage
    views: list[View] = field(default_factory=list)
    held: list[Any] = field(default_factory=list)
    moved: dict[View, tuple[torch.UntypedStorage, View]] = field(default_factory=dict)


def _rehouse(graph: _Graph, target: torch.device | None, memo: _Memo) -> _Homes:
    homes: _Homes = {}

    def home_of(storage: Any) -> _Home:
        return homes.setdefault(_untyped(storage)._cdata, _Home(_untyped(storage)))

    for recipe in graph.recipes.values():
        if recipe.view:
            home_of(recipe.args[0]).views.append(recipe.view)
    for storage in graph.storages:
        home_of(storage).held.append(storage)
        memo[id(storage)] = storage
    for home in homes.values():
        source, device = home.storage, target or home.storage.device
        if source.device.type == "meta":
            continue
        _require_within(home)
        blocks = None if home.held else plan_blocks(home.views, source.nbytes())
        _warn_of_bloat_left(home, blocks)
        if blocks is not None:
            nothing = torch.empty(0, dtype=torch.uint8, device=device).untyped_storage()
            home.moved = {view: (nothing, view._replace(offset=0)) for view in home.views if 0 in view.shape}
            for block in blocks:
                copied = copy_bytes(source, block.source, device)
                home.moved |= {old: (copied, new) for old, new in block.views.items()}
        elif device != source.device:
            copied = copy_bytes(source, Footprint(0, source.nbytes()), device)
            home.moved = {view: (copied, view) for view in home.views}
            for held in home.held:
                memo[id(held)] = copied if isinstance(held, torch.UntypedStorage) else _typed(copied, held)
    return homes


def _require_within(home: _Home) -> None:
    for view in home.views:
        if 0 not in view.shape and footprint_of(view).end > (size := home.storage.nbytes()):
            problem = f"A tensor of shape {list(view.shape)} lies outside its storage of {size:,} bytes."
            raise UsageError(
                f"{problem} Sharded training frees storages like this: gather the weights first."
            )


def _warn_of_bloat_left(home: _Home, blocks: list[PackedPart] | None) -> None:
    kept = home.storage.nbytes() if blocks is None else sum(block.source.size for block in blocks)
    left = 0 if home.held else kept - reached_bytes(home.views)
    if left > max(Settings.max_waste_bytes, Settings.max_waste_share * kept):
        cause = "views overlap in a shape that strides cannot describe, such as a row and a column"
        advice = "Clone them if they need not share memory."
        warnings.warn(f"{format_bytes(left)} of bloat remains, because {cause}. {advice}", stacklevel=4)


def _typed(storage: torch.UntypedStorage, old: Any) -> torch.TypedStorage:
    """torch's rebuilders take only typed storages, even for tensors that were saved with untyped ones."""
    return torch.TypedStorage(wrap_storage=storage, dtype=getattr(old, "dtype", torch.uint8), _internal=True)


def _rebuild(recipe: _Recipe, graph: _Graph, homes: _Homes, target: torch.device | None, memo: _Memo) -> None:
    tensor = recipe.tensor
    if id(tensor) in memo:
        return
    inner = graph.recipes_in(recipe)
    for part in inner:
        _rebuild(part, graph, homes, target, memo)
    args = [copy.deepcopy(part, memo) for part in recipe.parts]
    is_same = all(memo[id(part.tensor)] is part.tensor for part in inner) and not recipe.state
    if recipe.view:
        moved = homes[_untyped(recipe.args[0])._cdata].moved
        storage, view = moved.get(recipe.view, (_untyped(recipe.args[0]), recipe.view))
        args = [_typed(storage, recipe.args[0]), view.offset, view.shape, view.strides, *args]
        is_same = is_same and not moved
    elif target is not None and tensor.device not in (target, torch.device("meta")):
        is_same = False
        if recipe.name == "_rebuild_wrapper_subclass":
            args[6] = target
        elif recipe.name == "_rebuild_device_tensor_from_cpu_tensor":
            args[2] = target
    if is_same:
        memo[id(tensor)] = tensor
        return
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")
        built = recipe.function(*args)
    if recipe.subclass is not None and type(built) is not recipe.subclass:
        built = torch.Tensor._make_subclass(recipe.subclass, built, built.requires_grad)
    memo[id(tensor)] = built


def _set_state(tensor: torch.Tensor, state: Any) -> None:
    if type(tensor).__setstate__ is torch.Tensor.__setstate__:
        torch._utils._set_obj_state(tensor, state)
    else:
        tensor.__setstate__(state)
