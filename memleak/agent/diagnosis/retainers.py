"""Finds what keeps given blocks of tensor memory alive."""

import contextlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import torch

from memleak.agent.diagnosis.hints import CALLBACK, CPP_ONLY, HANDLES, NODE_HOOK, hint_for, hint_for_loop
from memleak.agent.diagnosis.paths import Path, PathWriter, chain_length, length_of, type_name
from memleak.agent.diagnosis.walk import (
    LocalName,
    Visit,
    Walk,
    find_roots,
    is_opaque_type,
    referents,
    unfinished_collections,
)
from memleak.agent.probes.collector import Collector
from memleak.agent.probes.tensors import is_node_type, is_tensor, storages_of, tensor_links
from memleak.capture.records import Evidence
from memleak.system.stacks import Block, is_user_file

MAX_RETAINERS = 10
_SAMPLE = 100  # paths written in full; the other blocks are taken to be like them
_PILE = 4  # blocks on one path, which is more than a step leaves behind
_LOOP_SEARCH = 20_000
_MANY_HANDLES = 32


def addresses_of(thing: Any) -> list[int]:
    if is_tensor(thing):
        return [storage.data_ptr() for storage in storages_of(thing)]
    if type(thing) is torch.UntypedStorage:
        with contextlib.suppress(RuntimeError):  # the placeholder of a wrapper subclass
            return [thing.data_ptr()]
    return []


def add_retainers(evidence: Evidence, blocks: Sequence[Block], workload: object, *, count_grows: bool) -> Any:
    """Fill in the retainers, the hint and any bound. Return the longest collection on the first path."""
    wanted = _sample(blocks)
    if not wanted:
        return None
    walk, found = Walk(), dict[int, Visit]()

    def search(roots: Iterable[tuple[str, Any]], into_libraries: bool) -> float:
        """Return the share of the bytes that is still not reached."""
        for visit, _ in walk.spread(roots, into_libraries=into_libraries):
            for address in addresses_of(visit.thing):
                if address in wanted:
                    found.setdefault(address, visit)
            if len(found) == len(wanted):
                break
        return 1 - sum(wanted[address] for address in found) / sum(wanted.values())

    users, libraries = find_roots(workload)
    handles = None
    if search(users, False) > 0.1:
        handles = _pile_of_handles(walk)
        if search(libraries, True) > 0.1 and walk.is_complete:
            search(unfinished_collections(Collector.recent_objects(), walk), False)

    writer, sizes, examples = PathWriter(), Counter[str](), dict[str, Path]()
    roots, counts = dict[str, str](), Counter[str]()
    for address, visit in found.items():
        path = writer.write_from_root(visit)
        roots.setdefault(path.shape, visit.path()[0].name)
        examples.setdefault(path.shape, path)
        sizes[path.shape] += wanted[address]
        counts[path.shape] += 1
    if piles := [sizes[shape] / count for shape, count in counts.items() if count >= _PILE]:
        # The line that leaks also made the latest result, or the input of the forward call that is under way.
        for shape, root in roots.items():
            is_input = isinstance(root, LocalName) and root.is_library
            if counts[shape] == 1 and (is_input or sizes[shape] <= 2 * max(piles)):
                del sizes[shape]
    ranked: list[tuple[int, str, Path | None]]
    ranked = [(size, examples[shape].text, examples[shape]) for shape, size in sizes.items()]
    unreached, orphan_hint = sum(size for address, size in wanted.items() if address not in found), None
    if unreached > 0.1 * sum(wanted.values()):
        addresses = {block.address for block in blocks} - set(found)
        text, orphan_hint = explain_unreached(addresses, walk, handles)
        ranked.append((unreached, text, None))
    ranked.sort(key=lambda entry: (-entry[0], not (entry[2] and entry[2].has_collection)))
    # The latest step's own results are alive too, and would only distract.
    ranked = [entry for entry in ranked if entry[0] >= 0.05 * ranked[0][0]][:MAX_RETAINERS]
    evidence.holders.retainers = [text for _, text, _ in ranked]
    top = ranked[0][2]
    evidence.holders.is_named = top is not None
    evidence.holders.hint = hint_for(top, walk.visits, count_grows=count_grows) if top else orphan_hint
    locals_ = [name for _, _, path in ranked if path and isinstance(name := roots[path.shape], LocalName)]
    if len(locals_) == len(ranked):
        evidence.holders.local_depth = min(name.depth for name in locals_)
        evidence.holders.is_library_local = all(name.is_library and name.depth for name in locals_)
    bounds = [path.bound if path else None for _, _, path in ranked]
    if all(bounds):
        evidence.holders.bound = max(
            filter(None, bounds), key=lambda bound: bound.capacity / max(1, bound.items)
        )
    if top is None:
        return None
    evidence.holders.is_cache, evidence.holders.graph_nodes = top.is_cache, _graph_nodes(top)
    return max(top.things, key=lambda thing: length_of(thing) or 0) if top.has_collection else None


def _graph_nodes(path: Path) -> int:
    nodes = [thing for thing in path.things if is_node_type(type(thing))]
    links = tensor_links(path.things[-1]) if is_tensor(path.things[-1]) else []
    nodes += [node for label, node in links if label == ".grad_fn"]
    return chain_length(nodes[0]) if nodes else 0


def _sample(blocks: Sequence[Block]) -> dict[int, int]:
    """Pick blocks at even intervals of bytes. Return their addresses with the bytes that each stands for."""
    stride = sum(block.size for block in blocks) / _SAMPLE
    picked, waiting = {}, 0
    for block in sorted(blocks, key=lambda block: (block.stack, block.address)):
        waiting += block.size
        if waiting >= stride:
            picked[block.address], waiting = waiting, 0
    return picked


def _pile_of_handles(walk: Walk) -> Path | None:
    """Return the path into the collection with the most handles to C++ objects, if it has many."""
    piles = defaultdict(list)
    for visit in walk.visits.values():
        if visit.parent and is_opaque_type(type(visit.thing)):
            piles[id(visit.parent)].append(visit)
    pile = max(piles.values(), key=len, default=[])
    return PathWriter().write_from_root(pile[0]) if len(pile) >= _MANY_HANDLES else None


def explain_unreached(unreached: set[int], walk: Walk, handles: Path | None) -> tuple[str, str | None]:
    """It looks at a sample of the nameless tensors, so `unreached` must be whole, not another sample."""
    if not walk.is_complete:
        return "unknown: the search ended at its limit before it reached these tensors", None
    objects = Collector.recent_objects()
    orphans = [thing for thing in objects if is_tensor(thing) and id(thing) not in walk.visits]

    def is_nameless(thing: Any) -> bool:
        return id(thing) not in walk.visits and not issubclass(type(thing), type)

    for orphan in orphans[:: max(1, len(orphans) // 20)]:
        loop = find_loop(orphan, is_nameless)
        if loop is None:
            continue
        nearby = _reachable(orphan, is_nameless)
        if any(address in unreached for thing, _ in nearby.values() for address in addresses_of(thing)):
            text = f"no variable, but a cycle through C++ that is never collected: {loop.text}"
            return text, hint_for_loop(loop)
    for function in objects:
        is_callback = type(function) is FunctionType and is_nameless(function)
        if is_callback and (path := _path_from_callback(function, unreached, walk)):
            if _graph_nodes(path) and _is_in_hook_table(function, objects):
                return f"a hook on a grad_fn, which its own tensor keeps alive: {path.text}", NODE_HOOK
            return f"a callback that only C code refers to: {path.text}", CALLBACK
    if handles:
        return f"C++, probably through {handles.text}", HANDLES
    return "C++ code: no Python variable refers to these tensors", CPP_ONLY


def _is_in_hook_table(function: FunctionType, objects: list[Any]) -> bool:
    """A node keeps its hooks in a dict, by the numbers of their handles."""
    tables = (thing for thing in objects if type(thing) in (dict, OrderedDict) and len(thing) < 16)
    return any(type(key) is int and hook is function for table in tables for key, hook in table.items())


def _path_from_callback(function: FunctionType, unreached: set[int], walk: Walk) -> Path | None:
    if is_user_file(function.__code__.co_filename):
        for visit, _ in walk.spread([(type_name(function), function)], into_libraries=False):
            if any(address in unreached for address in addresses_of(visit.thing)):
                return PathWriter().write_from_root(visit)
    return None


def _reachable(start: Any, is_inside: Callable[[Any], bool]) -> dict[int, tuple[Any, Any]]:
    """Return each object that `start` leads to, with the one before it. A loop brings `start` in too."""
    reached: dict[int, tuple[Any, Any]] = {}
    queue = deque([start])
    while queue and len(reached) < _LOOP_SEARCH:
        owner = queue.popleft()
        for target in referents(owner):
            if id(target) not in reached and is_inside(target):
                reached[id(target)] = (target, owner)
                queue.append(target)
    return reached


def find_loop(start: Any, is_inside: Callable[[Any], bool]) -> Path | None:
    """Return the shortest loop from `start` back to itself."""
    reached = _reachable(start, is_inside)
    if id(start) not in reached:
        return None
    chain = [start, reached[id(start)][1]]
    while chain[-1] is not start:
        chain.append(reached[id(chain[-1])][1])
    return PathWriter().write(type_name(start), chain[::-1])


def loop_holding(held: Any, garbage: Sequence[Any]) -> tuple[Path, Path | None] | None:
    """Return the nearest loop among `garbage` that keeps `held`, and the path from the loop to it."""
    members = {id(thing) for thing in garbage}
    owners = defaultdict(list)
    for thing in garbage:
        for target in referents(thing):
            owners[id(target)].append(thing)
    queue, seen = deque([[held]]), {id(held)}
    while queue and len(seen) < 200:
        chain = queue.popleft()
        is_plumbing = type(chain[0]) in (dict, tuple) or type_name(chain[0]) == "cell"
        # Reading an object's attributes may give it a dict, which is then not listed as garbage.
        loop = find_loop(chain[0], lambda thing: id(thing) in members or type(thing) is dict)
        if loop and not (is_plumbing and any(type(thing) not in (dict, tuple) for thing in loop.things)):
            return loop, PathWriter().write(type_name(chain[0]), chain) if len(chain) > 1 else None
        for owner in owners[id(chain[0])]:
            if id(owner) not in seen:
                seen.add(id(owner))
                queue.append([owner, *chain])
    return None
