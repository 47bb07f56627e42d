"""Shares out live tensor bytes among the names that hold them."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import repeat
from typing import NamedTuple

import torch

from memleak.agent.diagnosis.notebook_names import notebook_roots
from memleak.agent.diagnosis.paths import PathWriter, is_collection, type_name
from memleak.agent.diagnosis.retainers import addresses_of, explain_unreached
from memleak.agent.diagnosis.walk import HANDLED, SAVED, LocalName, Visit, Walk, find_roots
from memleak.agent.probes.tensors import is_node_type, is_tensor
from memleak.model.results import Holder
from memleak.system.garbage import collector_paused

_MOST_HOLDERS = 100
NOT_SEARCHED = "(not searched for)"


class Holding(NamedTuple):
    """Holders that add up to all the bytes, largest first, and the paths of those that are open caches."""

    holders: list[Holder]
    caches: list[str]


def find_holders(
    sizes: Mapping[int, int],
    *,
    into_libraries: bool = True,
    workload: object = None,
    unnamed: str | None = None,
) -> Holding:
    """`sizes` has the bytes of each block by its address. Each counts once, for the nearest name.

    What no name reaches is looked into, unless it is to be called `unnamed`.
    """
    walk, left, held = Walk(skips_data=True), dict(sizes), dict[int, tuple[Visit, Counter[str]]]()
    users, libraries = find_roots(workload)
    owners: dict[tuple[int, type], tuple[Visit, str]] = {}
    with collector_paused():
        for roots in (*notebook_roots(), users, *([libraries] if into_libraries else [])):
            # An optimizer is nearer to the parameters than their model is.
            for visit, _ in walk.spread(
                roots, into_libraries=roots is libraries, last=(torch.optim.Optimizer,)
            ):
                if size := sum(map(left.pop, addresses_of(visit.thing), repeat(0))):
                    place = (id(visit.parent), type(visit.thing))
                    owner, content = known = owners.get(place) or _owner_of(visit.path())
                    if owner is not visit:  # so its siblings have the same
                        owners[place] = known
                    if id(owner) not in held:
                        held[id(owner)] = owner, Counter()
                    held[id(owner)][1][content] += size
                if not left:
                    break
        totals, caches, writer = Counter[str](), [], PathWriter()
        for owner, contents in held.values():
            path, content = writer.write_from_root(owner), contents.most_common(1)[0][0]
            # The layers of a model each have one like it.
            text = re.sub(r"(?<=\.)\d+\b", "*", path.text) + (f" -> {content}" if content else "")
            totals[text] += contents.total()
            if path.is_cache and not isinstance(owner.path()[0].name, LocalName):
                caches.append(text)
        if left:
            if not (unnamed and walk.is_complete):
                unnamed = explain_unreached(set(left), walk, None)[0] if into_libraries else NOT_SEARCHED
            totals[unnamed] += sum(left.values())
    ranked = totals.most_common()
    if rest := ranked[_MOST_HOLDERS:]:
        ranked[_MOST_HOLDERS:] = [(f"({len(rest):,} more names)", sum(size for _, size in rest))]
    return Holding([Holder(*row) for row in ranked], sorted(set(caches), key=lambda text: -totals[text]))


def _owner_of(chain: list[Visit]) -> tuple[Visit, str]:
    """Return the collection, model or graph on the way to a tensor that stands for it, and what is in it."""
    if chain[0].name == HANDLED:
        return chain[0], "its traceback"
    modules = [visit for visit in chain if issubclass(type(visit.thing), torch.nn.Module)]
    tables = [vars(module.thing).get(name) for module in modules for name in ("_parameters", "_buffers")]
    is_weight = any(visit.thing is table for visit in chain for table in tables)
    for index, visit in enumerate(chain[:-1]):
        if is_weight and visit is modules[0]:
            return visit, ""
        if is_node_type(type(visit.thing)):
            has_leaf = any(type(one.thing).__name__ == "AccumulateGrad" for one in chain[index:])
            return visit, "parameters and gradients" if has_leaf else SAVED
        if is_collection(visit.parent and visit.parent.thing, visit.thing):
            below = [
                one for one in chain[index + 1 :] if is_tensor(one.thing) or any(one is m for m in modules)
            ]
            return visit, type_name((below or chain[-1:])[0].thing)
    return chain[-1], ""
