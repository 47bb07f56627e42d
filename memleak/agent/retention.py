"""Measures the tensors that a piece of work allocated and left alive."""

import gc
from typing import NamedTuple

from memleak.agent.diagnosis.holders import Holding, find_holders
from memleak.agent.probes import registry
from memleak.model.places import Places
from memleak.model.site import Site
from memleak.system.stacks import Block, Stack

_WORTH_A_SEARCH = 64 * 1024  # of the libraries, which takes seconds


class Retained(NamedTuple):
    size: int
    sites: list[Site]
    holding: Holding


def _live_blocks() -> list[Block]:
    return [block for probe in registry.probes_in_use() for block in probe.blocks()]


class Retention:
    """Create it before the work, on the host and every device at once."""

    def __init__(self) -> None:
        self._before = {block.address: block for block in _live_blocks()}
        self._stacks: dict[int, Stack] = {}

    def note_stacks(self) -> None:
        """Call while allocations are traced, and as late as can be."""
        self._stacks = {block.address: block.stack for block in _live_blocks() if block.stack}

    def _new_blocks(self) -> dict[int, int]:
        return {block.address: block.size for block in _live_blocks() if self._is_new(block)}

    def _is_new(self, block: Block) -> bool:
        """A new block often takes the place of a freed one of its size, and only its stack tells."""
        old = self._before.get(block.address)
        return not old or old.size != block.size or self._stacks.get(block.address, old.stack) != old.stack

    def measure(self, limit: float | None) -> Retained:
        """Call once the work has been dropped."""
        for _ in range(3):  # what a collection frees in C++ may hold another cycle
            if not self._new_blocks() or not gc.collect():
                break
        sizes, places = self._new_blocks(), Places()
        total, by_stack = sum(sizes.values()), dict[Stack, int]()
        for address, size in sizes.items():
            stack = self._stacks.get(address, ())
            by_stack[stack] = by_stack.get(stack, 0) + size
        is_wanted = total > (_WORTH_A_SEARCH if limit is None else min(limit, _WORTH_A_SEARCH))
        holding = find_holders(sizes, into_libraries=is_wanted) if total else Holding([], [])
        return Retained(total, places.sites(places.group(by_stack)), holding)
