"""Finds which names hold more than they did before, for growth that has no tensor blocks to look for."""

import array
import io
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from memleak.devices.tensors import is_node_type, is_tensor, storages_of
from memleak.diagnosis.hints import hint_for
from memleak.diagnosis.paths import Path, PathWriter, length_of
from memleak.diagnosis.walk import LEAVES, Visit, Walk, find_roots, is_array, is_opaque_type
from memleak.recording.records import Evidence

# Rough sizes: the weights only rank the holders, and are never reported.
_OBJECT_BYTES, _REFERENCE_BYTES, _NODE_BYTES, _HANDLE_BYTES = 64, 16, 500, 2048
_WORTH_REMEMBERING = 256
_DOMINANT = 0.6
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

    below: dict[int | str, int]
    nodes: int


def _key(visit: Visit) -> int | str:
    return visit.name or id(visit.thing)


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


def _weigh(workload: object) -> tuple[Walk, Weights]:
    walk, below, nodes = Walk(), defaultdict[int | str, int](int), 0
    for roots, into_libraries in zip(find_roots(workload), (False, True), strict=True):
        for visit, targets in walk.spread(roots, into_libraries=into_libraries):
            below[_key(visit)] += _own_bytes(visit.thing, targets)
            nodes += is_node_type(type(visit.thing))
    for visit in reversed(walk.visits.values()):
        if visit.parent is not None:
            below[_key(visit.parent)] += below[_key(visit)]
    return walk, Weights(below, nodes)


def weigh(workload: object) -> Weights:
    weights = _weigh(workload)[1]
    large = {key: size for key, size in weights.below.items() if size >= _WORTH_REMEMBERING}
    return Weights(large, weights.nodes)


def add_growing_holders(
    evidence: Evidence, before: Weights, workload: object, least: float
) -> tuple[int, list[Path]]:
    """Name the holders that gained `least` bytes or more. Return the autograd nodes gained, and the paths."""
    walk, after = _weigh(workload)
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
    threads = ("_bootstrap", "run()", "wait()")
    named = (root for root in children[id(None)] if not root.name.startswith(threads))
    roots, writer = sorted(named, key=gain, reverse=True)[:3], PathWriter()
    growing = (root for root in roots if gain(root) >= max(least, 0.2 * gain(roots[0])))
    paths = [writer.write_from_root(descend(root)) for root in growing]
    evidence.retainers = list(dict.fromkeys(path.text for path in paths))
    evidence.is_named = bool(paths)
    if paths:
        evidence.hint = hint_for(paths[0], walk.visits)
        evidence.bound = paths[0].bound if all(path.bound for path in paths) else None
    return after.nodes - before.nodes, paths
