"""Which growth is only a symptom of another."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from memleak.analysis.cases import Case
from memleak.capture import kinds
from memleak.capture.kinds import KIB, MIB, SeriesKind


class _Share(NamedTuple):
    """How much of a symptom comes with one unit of a cause."""

    most: float  # where the cause stands, and so will be looked at
    least: float  # where it was excused: only what it cannot do without


# A kept tensor may have a graph and buffers. A bare one has three objects, and a page of padding at most.
HEAP_PER_BLOCK = _Share(64 * KIB, 2 * KIB)
_PAGE, _ROUNDED_SHARE = 4 * KIB, 1 / 4  # jemalloc and tcmalloc round a block up by as much as a quarter
_MOST_NODE_BYTES = 4096  # an autograd node takes some 500 to 1,500
_ALL = _Share(math.inf, 0)
_OF_HEAP = {
    kinds.FD: _Share(16 * KIB, 16 * KIB),
    kinds.THREAD: _Share(64 * KIB, 16 * KIB),
    kinds.PROCESS: _Share(MIB, 64 * KIB),
    kinds.PRIVATE_POOL: _Share(1 / 32, 1 / 32),  # a pool has 2 MiB or more, and its graph 64 KiB
}
_MEMORY = (kinds.TENSOR, kinds.PYTHON, kinds.NATIVE)
_WITH_HOLES = _Share(math.inf, 2)  # what is kept pins the holes beside it in malloc's heap
_SHARES: dict[SeriesKind, dict[SeriesKind, _Share]] = {
    kinds.PYTHON: _OF_HEAP,
    kinds.NATIVE: _OF_HEAP,
    kinds.RESIDENT: dict.fromkeys(_MEMORY, _WITH_HOLES)
    | dict.fromkeys((kinds.COLLECTED, kinds.THREAD, kinds.PROCESS, kinds.FD, kinds.PRIVATE_POOL), _ALL),
    kinds.COPIED: dict.fromkeys(_MEMORY, _Share(2, 2)),  # new memory first fills the inherited heap's holes
    kinds.THREAD: {kinds.PROCESS: _Share(math.inf, 2)},  # that feed its queues
    kinds.FD: {kinds.PROCESS: _Share(math.inf, 8)},  # its pipes
    kinds.SHARED: {kinds.PROCESS: _ALL, kinds.FD: _ALL, kinds.PINNED: _Share(math.inf, 2)},
    kinds.PRIVATE_POOL: {kinds.TENSOR: _ALL},
    kinds.STRANDED: {kinds.TENSOR: _Share(math.inf, math.inf)},  # any growth leaves gaps on its way
    kinds.GAPS: dict.fromkeys((kinds.TENSOR, kinds.STRANDED), _Share(math.inf, math.inf)),
}


def _brought(symptom: Case, cause: Case, is_standing: bool) -> float:
    """Return how much of the symptom's growth in a step the cause accounts for."""
    kind, found = symptom.suspect.kind, cause.suspect
    if kind.is_heap and found.kind in (kinds.TENSOR, kinds.PINNED):
        rounding = _ROUNDED_SHARE * found.trend.per_step * (found.device == "cpu")
        if not is_standing:
            return found.blocks_per_step * HEAP_PER_BLOCK.least + min(rounding, found.blocks_per_step * _PAGE)
        graphs = max(1, found.blocks_per_step) * cause.holders.graph_nodes * _MOST_NODE_BYTES
        return max(graphs, found.blocks_per_step * HEAP_PER_BLOCK.most + rounding)
    is_on_host = found.device == "cpu" or found.kind is kinds.PRIVATE_POOL  # as the graph of a pool is
    is_elsewhere = found.device != symptom.suspect.device and not (
        is_on_host and symptom.suspect.device == "host"
    )
    share = _SHARES.get(kind, {}).get(found.kind)
    return (
        share[not is_standing] * found.trend.per_step
        if share and found.trend.per_step and not is_elsewhere
        else 0
    )


def cause_of(symptom: Case, standing: Sequence[Case], excused: Sequence[Case]) -> Case | None:
    """Return the main cause, if the causes together account for all of this growth."""
    causes = [(cause, True) for cause in standing] + [(cause, False) for cause in excused]
    amounts = [
        (_brought(symptom, cause, is_standing), cause)
        for cause, is_standing in causes
        if cause.suspect.is_growing
    ]
    total = sum(amount for amount, _ in amounts)
    return (
        max(amounts, key=lambda pair: pair[0])[1]
        if total and symptom.suspect.trend.per_step <= total
        else None
    )
