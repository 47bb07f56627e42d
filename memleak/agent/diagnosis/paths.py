"""Writes a chain of references in a user's terms: `meter.total -> grad_fn (512 chained nodes)`."""

import contextlib
import functools
import gc
import re
import types
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch

from memleak.agent.diagnosis.literals import HIDDEN, is_in_program
from memleak.agent.diagnosis.walk import SAVED, Visit, named_links
from memleak.agent.probes.tensors import is_node_type, is_tensor
from memleak.capture.records import Bound

LRU_CACHE: Any = type(functools.lru_cache(maxsize=1)(len))
_COLLECTIONS: tuple[Any, ...] = (list, deque, set, frozenset, dict, tuple)
_MODULE_TABLES = ("._modules", "._parameters", "._buffers")
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)
# Attributes that C code provides and that are safe to read.
_EXCEPTION_SLOTS = ("__traceback__", "__context__", "__cause__", "args", "tb_frame", "tb_next")
_BUILT_IN_SLOTS = (*_EXCEPTION_SLOTS, "__self__", "__func__", "_backward_hooks", "cell_contents")
_FEW = 16  # a dict or tuple of up to this many items is a record, so its key is worth naming
_MAX_SEGMENTS = 10
_REPEATED = re.compile(r"(\.\w+(?:\[\w+\])?|\[\w+\]| closure \w+)\1{2,}")
_MOST_NAMES = 200  # a namespace with more is a collection, whose keys are made up as it grows


@dataclass
class Path:
    """A chain of references, with what the hints need to know about it."""

    text: str
    things: list[Any]
    labels: list[str] = field(default_factory=list)  # labels[i] leads from things[i] to things[i + 1]
    bound: Bound | None = None
    has_collection: bool = False
    is_cache: bool = False  # the first collection on it is a table with no bound

    @property
    def shape(self) -> str:
        """Equal for paths that differ only in their counts."""
        return re.sub(r"[\d,]+ (items?|chained nodes)|(?<=grad_fn) \([\d,]+ chained nodes\)", "", self.text)


def type_name(thing: Any) -> str:
    kind = type(thing)
    if kind is types.FunctionType:
        return f"{thing.__name__}()"
    if kind is types.FrameType:
        return f"frame of {thing.f_code.co_name}()"
    if kind is types.GeneratorType:
        return f"generator {thing.__name__}()"
    if issubclass(kind, type):
        return f"class {type.__dict__['__name__'].__get__(thing)}"
    return kind.__name__


def length_of(thing: Any) -> int | None:
    base = next((base for base in _COLLECTIONS if issubclass(type(thing), base)), None)
    return None if base is None else int(base.__len__(thing))


def _instance_dict(thing: Any) -> Any:
    if issubclass(type(thing), type):
        return type.__dict__["__dict__"].__get__(thing)
    for kind in type(thing).__mro__:
        if type(slot := vars(kind).get("__dict__")) in _SLOTS:
            return slot.__get__(thing)  # type: ignore[union-attr]
    return {}


def _attribute(name: object, owner: Any) -> str:
    """Attributes can be made from data too. Those of a module count as part of the program."""
    is_shown = type(name) is str and (issubclass(type(owner), torch.nn.Module) or is_in_program(name, owner))
    return f".{name}" if is_shown else f"[{HIDDEN}]"


def _attribute_of(owner: Any, target: Any) -> str | None:
    for name, value in list(_instance_dict(owner).items()):
        if value is target:
            return _attribute(name, owner)
    for kind in type(owner).__mro__:
        for name, slot in list(vars(kind).items()):
            if type(slot) is types.MemberDescriptorType or (type(slot) in _SLOTS and name in _BUILT_IN_SLOTS):
                with contextlib.suppress(AttributeError, ValueError, RuntimeError):  # an empty slot
                    if slot.__get__(owner) is target:
                        return f".{name}"
    return None


def _label(owner: Any, target: Any) -> str:
    """Return how `owner` refers to `target`. It is empty for an item of a collection."""
    for label, linked in named_links(owner):
        if linked is target:
            return label
    if type(owner) is types.GeneratorType and owner.gi_frame is not None:
        return next((label for label, value in named_links(owner.gi_frame) if value is target), "")
    if (length_of(owner) or 0) <= _FEW:
        if issubclass(type(owner), dict):
            keys = (key for key, value in list(dict.items(owner)) if value is target and type(key) is str)
            if (key := next(keys, None)) is not None:
                return f"[{key[:40]!r}]" if is_in_program(key, owner) else f"[{HIDDEN}]"
        if type(owner) is tuple:
            return next((f"[{index}]" for index, item in enumerate(owner) if item is target), "")
    return _attribute_of(owner, target) or ""


def _without_plumbing(things: Sequence[Any]) -> tuple[list[Any], list[str]]:
    """Label each reference, and leave out the dictionaries and cells that only carry a name."""
    kept, labels = [things[0]], list[str]()
    for target in things[1:]:
        carrier = kept[-1]
        if labels and type(carrier) is types.CellType:
            kept[-1], labels[-1] = target, _label(kept[-2], target)
        elif labels and _is_namespace(kept[-2], labels[-1], carrier):
            name = next((key for key, value in list(carrier.items()) if value is target), "?")
            kept[-1], labels[-1] = target, _attribute(name, kept[-2])
        else:
            # Thousands of chained nodes are not worth a look each.
            is_chain = is_node_type(type(carrier)) and is_node_type(type(target))
            labels.append("next" if is_chain else _label(carrier, target))
            kept.append(target)
    return kept, labels


def _is_namespace(owner: Any, label: str, table: Any) -> bool:
    if type(table) not in (dict, OrderedDict) or (length_of(table) or 0) > _MOST_NAMES:
        return False
    is_class_body = issubclass(type(owner), type) and not label
    return label in _MODULE_TABLES or is_class_body or table is _instance_dict(owner)


def is_collection(owner: Any, thing: Any) -> bool:
    """Say whether `thing` holds items, and is not merely where its owner keeps its attributes."""
    if type(thing) not in (dict, OrderedDict):
        return _capacity(thing) is not None and not (type(thing) is tuple and len(thing) <= _FEW)
    return not _is_namespace(owner, _attribute_of(owner, thing) or "", thing)


def _capacity(thing: Any) -> tuple[int, int | None] | None:
    """Return the items and the most items of a collection or a cache."""
    if type(thing) is LRU_CACHE:
        info = thing.cache_info()
        return info.currsize, info.maxsize
    if (length := length_of(thing)) is None:
        return None
    return length, deque.maxlen.__get__(thing) if issubclass(type(thing), deque) else None


def chain_length(node: Any) -> int:
    seen, pending = {id(node): node}, [node]
    while pending and len(seen) < 1_000_000:
        for label, target in named_links(pending.pop()):
            if label == "next" and id(target) not in seen:
                seen[id(target)] = target
                pending.append(target)
    return len(seen)


class PathWriter:
    def __init__(self) -> None:
        self._chains: dict[int, int] = {}

    def write_from_root(self, visit: Visit) -> Path:
        chain = visit.path()
        return self.write(chain[0].name, [link.thing for link in chain])

    def write(self, name: str, chain: Sequence[Any]) -> Path:
        things, labels = _without_plumbing(chain)
        path = Path("", things, labels)
        segments = [name]
        for index, label in enumerate(labels):
            owner, target = things[index], things[index + 1]
            if label == ".grad_fn" or (not label and is_tensor(owner) and is_node_type(type(target))):
                segments.append(self._graph(target))
            elif label == "saved":
                segments.append(SAVED)
            elif label in ("next", ".tb_next"):
                continue
            elif is_node_type(type(owner)):
                is_custom = issubclass(type(owner), torch.autograd.function.FunctionCtx)
                segments.append(f"{type_name(owner)}{' ctx' * is_custom}{label}")
            elif label == ".tb_frame":
                segments.append(type_name(target))
            elif label:
                segments[-1] += label
            elif index and type(things[index - 1]) is LRU_CACHE and type(owner) is dict:
                segments[-1] = type_name(target)
            else:
                self._count(owner, segments, path)
                segments.append(type_name(target))
        is_counted, last = self._count(things[-1], segments, path) is not None, type_name(things[-1])
        if not (is_counted or segments[-1] in (last, SAVED) or is_node_type(type(things[-1]))):
            segments.append(last)
        path.text = _joined(segments)
        return path

    def _graph(self, node: Any) -> str:
        if id(node) not in self._chains:
            self._chains[id(node)] = chain_length(node)
        nodes = self._chains[id(node)]
        return f"grad_fn ({nodes:,} chained nodes)" if nodes > 1 else "grad_fn"

    def _count(self, thing: Any, segments: list[str], path: Path) -> int | None:
        if (capacity := _capacity(thing)) is None:
            return None
        is_table = type(thing) is LRU_CACHE or issubclass(type(thing), dict)
        path.is_cache |= is_table and capacity[1] is None and not path.has_collection
        (items, most), path.has_collection = capacity, True
        if most is not None and items < most and path.bound is None:
            path.bound = Bound(_joined(segments), items, most)
        kind = "lru_cache" if type(thing) is LRU_CACHE else type(thing).__name__
        count = f"{items:,} item{'s' * (items != 1)}{'' if most is None else f' of {most:,}'}"
        segments[-1] += f" ({count})" if segments[-1] == kind else f" ({kind}, {count})"
        return items


def _joined(segments: list[str]) -> str:
    shortened = [_REPEATED.sub(r"\1\1...", segment)[:200] for segment, _ in groupby(segments)]
    if len(shortened) > _MAX_SEGMENTS:
        shortened[_MAX_SEGMENTS - 4 : -3] = ["..."]
    return " -> ".join(shortened)


def is_keyed_by_id(table: Any, known: dict[int, Any]) -> bool:
    """Say whether a dict's newest key is the address of an object."""
    if not issubclass(type(table), dict) or not dict.__len__(table):
        return False
    key = next(dict.__reversed__(table))
    parts = key if type(key) is tuple else (key,)
    inside = {id(part) for part in gc.get_referents(dict.__getitem__(table, key))} if type(key) is int else ()
    return any(type(part) is int and (part in known or part in inside) for part in parts)
