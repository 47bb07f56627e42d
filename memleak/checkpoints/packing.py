"""Plan a smaller home for the views of one storage, in which shared elements are still shared.

A block is a box in the storage, such as some rows and columns of a matrix, that is copied densely.
Views that share no byte get blocks of their own. Views that overlap get the smallest box found around
them all, since strides cannot describe any other shape.
"""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from memleak.checkpoints.contents import View
from memleak.checkpoints.footprint import Counter, Footprint, footprint_of, simplified

_MOST_COMPARED = 64  # pairs grow with the square, so more overlapping views than this stay together
_MOST_GRIDS = 8


class PackedPart(NamedTuple):
    source: Footprint
    views: dict[View, View]  # from the old storage to the dense copy of `source`

    @property
    def itemsize(self) -> int:
        return max(view.itemsize for view in self.views)


def plan_blocks(views: Iterable[View], nbytes: int) -> list[PackedPart] | None:
    """Return blocks that hold every view with elements, or None if they would save nothing."""
    groups: dict[Footprint, list[View]] = defaultdict(list)
    for view in dict.fromkeys(views):
        if 0 not in view.shape:
            groups[footprint_of(view)].append(view)
    if not nbytes or Footprint(0, nbytes) in groups:
        return None
    counter = Counter()
    blocks = []
    for cluster in _clusters(groups):
        parts = _overlapping_parts(cluster, counter)
        choices = [parts, [cluster]] if len(parts) > 1 else [parts]
        plans = ([_smallest_block(part, groups, nbytes) for part in choice] for choice in choices)
        blocks += min(plans, key=lambda plan: sum(block.source.size for block in plan))
    return blocks if sum(block.source.size for block in blocks) < nbytes else None


def _clusters(footprints: Iterable[Footprint]) -> list[list[Footprint]]:
    """Group the footprints whose spans meet."""
    clusters: list[list[Footprint]] = []
    end = 0
    for footprint in sorted(footprints):
        if footprint.start >= end:
            clusters.append([])
        clusters[-1].append(footprint)
        end = max(end, footprint.end)
    return clusters


def _overlapping_parts(cluster: list[Footprint], counter: Counter) -> list[list[Footprint]]:
    """Group the footprints that share bytes."""
    if len(cluster) == 1:
        return [cluster]
    sizes = {footprint: counter.union([footprint]) for footprint in cluster}
    if counter.union(cluster) == sum(sizes.values()):
        return [[footprint] for footprint in cluster]
    if len(cluster) > _MOST_COMPARED:
        return [cluster]
    parts: list[list[Footprint]] = []
    for new in cluster:
        overlaps = (any(counter.union([new, old]) < sizes[new] + sizes[old] for old in p) for p in parts)
        touched = list(itertools.compress(parts, overlaps))
        parts = [*(part for part in parts if part not in touched), [new, *itertools.chain(*touched)]]
    return parts


def _smallest_block(part: list[Footprint], groups: dict[Footprint, list[View]], nbytes: int) -> PackedPart:
    views = [view for footprint in part for view in groups[footprint]]
    unit = max(view.itemsize for view in views)
    start = min(footprint.start for footprint in part) // unit * unit
    shifted = {view: view._replace(offset=view.offset - start // view.itemsize) for view in views}
    best = PackedPart(Footprint(start, max(footprint.end for footprint in part) - start), shifted)
    for strides in _grids(part, start):
        if all(stride % unit == 0 for stride in strides):
            for origin in (start, 0):
                box = _box(views, origin, [1, *strides], unit)
                if box and box.source.end <= nbytes and box.source.size < best.source.size:
                    best = box
    return best


def _grids(part: list[Footprint], start: int) -> Iterator[Sequence[int]]:
    """Guess the strides of the tensor that the views were cut from."""
    own = list(dict.fromkeys(tuple(stride for stride, _ in piece.axes) for piece in part if piece.axes))
    yield from own[:_MOST_GRIDS]
    if own and (len(part) > 1 or part[0].first_tangled_axis() is not None):
        every = sorted(set(itertools.chain(*own)))
        yield every[:_MOST_GRIDS]
        yield [math.gcd(*every)]
        yield [math.gcd(*every, *(piece.start - start for piece in part))]


def _digits(position: int, grid: list[int]) -> list[int]:
    digits = []
    for stride in reversed(grid):
        digit, position = divmod(position, stride)
        digits.append(digit)
    return digits[::-1]


def _box(views: list[View], origin: int, grid: list[int], unit: int) -> PackedPart | None:
    """Return the box around the views in the grid's coordinates, or None if one wraps round an edge."""
    corners, steps, far_corners = [], [], []
    for view in views:
        corners.append(_digits(view.offset * view.itemsize - origin, grid))
        steps.append([_digits(stride * view.itemsize, grid) for stride in view.strides])
        far = [corners[-1][0] + view.itemsize - 1, *corners[-1][1:]]
        for size, step in zip(view.shape, steps[-1], strict=True):
            far = [digit + (size - 1) * move for digit, move in zip(far, step, strict=True)]
        far_corners.append(far)
    low = [min(digits) for digits in zip(*corners, strict=True)]
    low[0] -= low[0] % unit
    counts = [max(digits) + 1 - least for least, *digits in zip(low, *far_corners, strict=True)]
    counts[0] += -counts[0] % unit
    source = Footprint(origin + _dot(low, grid), counts[0], tuple(zip(grid[1:], counts[1:], strict=True)))
    if source.first_tangled_axis() is not None:
        return None
    dense = list(itertools.accumulate(counts[:-1], operator.mul, initial=1))
    moved = {}
    for view, corner, view_steps in zip(views, corners, steps, strict=True):
        offset = (_dot(corner, dense) - _dot(low, dense)) // view.itemsize
        strides = tuple(_dot(step, dense) // view.itemsize for step in view_steps)
        moved[view] = view._replace(offset=offset, strides=strides)
    return PackedPart(simplified(*source), moved)


def _dot(digits: Sequence[int], strides: Sequence[int]) -> int:
    return sum(map(operator.mul, digits, strides))
