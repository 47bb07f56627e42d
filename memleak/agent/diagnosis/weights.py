"""Finds which names hold more than they did before, for growth that has no tensor blocks to look for."""

import array
import io
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from memleak.agent.diagnosis.buffers import Extent, extents_of, has_any, samples_of
from memleak.agent.diagnosis.hints import hint_for
from memleak.agent.diagnosis.paths import Path, PathWriter, length_of
from memleak.agent.diagnosis.walk import LEAVES, LocalName, Visit, Walk, find_roots, is_array, is_opaque_type
from memleak.agent.probes.not_plain import NOT_PLAIN
from memleak.agent.probes.tensors import is_node_type, is_tensor, storages_of
from memleak.capture.records import Evidence
from memleak.model.results import Holder

# Rough sizes. Those of arrays, strings and buffers are exact.
_OBJECT_BYTES, _REFERENCE_BYTES, _NODE_BYTES, _HANDLE_BYTES = 64, 16, 500, 2048
_WORTH_REMEMBERING = 256
_DOMINANT = 0.6
_Key = int | tuple[str, int]
_LEAST_ARRAY, _FEW_ARRAYS = 4096, 32  # as in a batch
# These reserve room ahead and grow in rare jumps, so they are weighed by what they hold.
BUFFERS: dict[type, Callable[[Any], int]] = {
    bytearray: len,
    array.array: lambda items: len(items) * items.itemsize,
    io.BytesIO: lambda stream: 0 if stream.closed else stream.tell(),
    io.StringIO: lambda stream: 0 if stream.closed else stream.tell(),
}


@dataclass(frozen=True)
class Weights:
    """The bytes below each root by name and each object by address. It keeps no object alive."""

    below: dict[_Key, int]
    nodes: int
    into_libraries: bool  # their globals were weighed too
    not_plain: dict[_Key, int]  # the part of `below` that is no mere data
    arrays: dict[_Key, dict[Extent, list[bytes]]]  # samples of those below each root that has only a few


class HolderGrowth(NamedTuple):
    """The holders that have gained, and what they gained."""

    paths: list[Path]
    sizes: list[int]
    nodes: int  # of autograd
    is_plain: bool

    @property
    def size(self) -> int:
        return sum(self.sizes)


def _key(visit: Visit) -> _Key:
    return (visit.name, visit.namesakes) if visit.name else id(visit.thing)


def _flat_bytes(thing: Any) -> int:
    return BUFFERS.get(type(thing), sys.getsizeof)(thing)


def _own_bytes(thing: Any, targets: list[Any]) -> int:
    if type(thing) in LEAVES or type(thing) in BUFFERS:
        return _flat_bytes(thing)
    if is_node_type(type(thing)):
        return _NODE_BYTES
    size = _HANDLE_BYTES if is_opaque_type(type(thing)) else _OBJECT_BYTES
    size += _REFERENCE_BYTES * len(targets)
    if is_tensor(thing):  # memory borrowed from NumPy or a buffer is heap, and cannot be resized
        size += sum(storage.nbytes() for storage in storages_of(thing) if not storage.resizable())
    if is_array(thing):
        size += sys.modules["numpy"].ndarray.__sizeof__(thing)
    return size + sum(_flat_bytes(target) for target in targets if type(target) in LEAVES)


def _weigh(workload: object, into_libraries: bool, share: float = 1) -> tuple[Walk, Weights]:
    walk, below, not_plain, nodes = Walk(share), Counter[_Key](), Counter[_Key](), 0
    users, libraries = find_roots(workload)
    libraries = [root for root in libraries if into_libraries or isinstance(root[0], LocalName)]
    for roots in (users, libraries):
        for visit, targets in walk.spread(roots, into_libraries=into_libraries and roots is libraries):
            below[_key(visit)] += _own_bytes(visit.thing, targets)
            nodes += is_node_type(type(visit.thing))
    for visit in reversed(walk.visits.values()):
        kind, key = type(visit.thing), _key(visit)
        if issubclass(kind, NOT_PLAIN) or is_node_type(kind) or is_opaque_type(kind):
            not_plain[key] = below[key]
        if visit.parent is not None:
            below[_key(visit.parent)] += below[key]
            if key in not_plain:
                not_plain[_key(visit.parent)] += not_plain[key]
    return walk, Weights(below, nodes, into_libraries, not_plain, _arrays(walk, below))


def _arrays(walk: Walk, below: Counter[_Key]) -> dict[_Key, dict[Extent, list[bytes]]]:
    by_root = defaultdict[_Key, list[Extent]](list)
    for visit in walk.visits.values():
        if below[_key(visit)] >= _LEAST_ARRAY and (is_array(visit.thing) or is_tensor(visit.thing)):
            by_root[_key(visit.path()[0])] += extents_of(visit.thing)
    few = ((root, extents) for root, extents in by_root.items() if len(extents) <= _FEW_ARRAYS)
    return {root: {extent: samples_of(extent) for extent in extents} for root, extents in few}


def _is_afresh(root: _Key, gain: int, before: Weights, after: Weights) -> bool:
    """Say whether a name has gained only by larger arrays, which have nothing of those that they replace."""
    old, new = before.arrays.get(root, {}), after.arrays.get(root, {})
    samples = [sample for extent in old.keys() - new.keys() for sample in old[extent]]
    is_all = sum(one.size for one in new) - sum(one.size for one in old) >= gain - _WORTH_REMEMBERING
    is_copied = any(has_any(extent, samples) for extent in new.keys() - old.keys())
    return bool(samples) and len(new) <= len(old) and is_all and not is_copied


def weigh(workload: object, into_libraries: bool) -> Weights:
    """Weigh the user's names and all locals, and the libraries' globals if asked."""
    weights = _weigh(workload, into_libraries, share=0.5)[1]  # it has to be done again
    large = {key: size for key, size in weights.below.items() if size >= _WORTH_REMEMBERING}
    return Weights(large, weights.nodes, into_libraries, {}, weights.arrays)


def add_growing_holders(evidence: Evidence, before: Weights, workload: object, least: float) -> HolderGrowth:
    """Name the holders that gained `least` bytes or more."""
    walk, after = _weigh(workload, before.into_libraries)
    children = defaultdict(list)
    for visit in walk.visits.values():
        if after.below[_key(visit)] >= _WORTH_REMEMBERING:
            children[id(visit.parent)].append(visit)

    def gain(visit: Visit) -> int:
        return after.below[_key(visit)] - before.below.get(_key(visit), 0)

    def descend(visit: Visit) -> Visit:
        """Follow the growth down to where it spreads out."""
        for _ in range(40):
            child = max(children[id(visit)], key=gain, default=None)
            if child is None or gain(child) < _DOMINANT * gain(visit) or is_node_type(type(visit.thing)):
                break
            if _key(child) not in before.below and (length_of(visit.thing) or 0) > 16:
                break
            visit = child
        return visit

    # Leaked threads each bring a stack of library frames, which says nothing about who started them.
    named = (root for root in children[id(None)] if not getattr(root.name, "is_of_threading", False))
    roots, writer = sorted(named, key=gain, reverse=True)[:3], PathWriter()
    growing = (root for root in roots if gain(root) >= max(least, 0.2 * gain(roots[0])))
    holders = list(map(descend, growing))
    paths = list(map(writer.write_from_root, holders))
    evidence.holders.retainers = list(dict.fromkeys(path.text for path in paths))
    evidence.holders.is_named, evidence.has_compared = bool(paths), True
    gainers = [root for root in children[id(None)] if gain(root) >= min(least, _LEAST_ARRAY)]
    is_afresh = all(_is_afresh(_key(root), gain(root), before, after) for root in gainers)
    evidence.holders.is_afresh = bool(paths) and is_afresh
    if paths:
        evidence.holders.hint = hint_for(paths[0], walk.visits)
        evidence.holders.bound = paths[0].bound if all(path.bound for path in paths) else None
    is_plain = bool(holders) and all(
        after.not_plain.get(_key(v), 0) < after.below[_key(v)] / 4 for v in holders
    )
    return HolderGrowth(paths, list(map(gain, holders)), after.nodes - before.nodes, is_plain)


def heaviest(workload: object, least: int) -> list[Holder]:
    """Return the names that hold the most data that is no tensor of torch's own."""
    found = add_growing_holders(Evidence(), Weights({}, 0, False, {}, {}), workload, least)
    return [Holder(path.text, size) for path, size in zip(found.paths, found.sizes, strict=True)]
