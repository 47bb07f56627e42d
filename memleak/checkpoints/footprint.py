"""Count the bytes that strided views reach, exactly, and without visiting their elements."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from memleak.checkpoints import limits
from memleak.checkpoints.contents import View
from memleak.checkpoints.limits import Unreadable

Axis = tuple[int, int]  # a stride in bytes, and a count


class Footprint(NamedTuple):
    """A run of bytes, repeated along each axis. The axes go from the shortest stride to the longest."""

    start: int
    run: int
    axes: tuple[Axis, ...] = ()

    @property
    def end(self) -> int:
        return self.start + self.run + sum(stride * (count - 1) for stride, count in self.axes)

    @property
    def size(self) -> int:
        """The bytes reached, provided that no two repeats overlap."""
        return self.run * math.prod(count for _, count in self.axes)

    def first_tangled_axis(self) -> int | None:
        """Return the first axis whose repeats reach into one another."""
        extent = self.run
        for index, (stride, count) in enumerate(self.axes):
            if stride < extent:
                return index
            extent += stride * (count - 1)
        return None


def simplified(start: int, run: int, axes: Iterable[Axis]) -> Footprint:
    """Return the same bytes with the fewest axes."""
    kept: list[Axis] = []
    for stride, count in sorted(axes):
        if count == 1 or stride == 0:
            continue
        if stride <= run:
            run += stride * (count - 1)
            continue
        for index, (inner, inner_count) in enumerate(kept):
            if stride % inner == 0 and stride <= inner * inner_count:
                kept[index] = (inner, inner_count + stride // inner * (count - 1))
                break
        else:
            kept.append((stride, count))
    return Footprint(start, run, tuple(kept))


def footprint_of(view: View) -> Footprint:
    """Return the footprint of a view that has at least one element."""
    axes = [(stride * view.itemsize, size) for stride, size in zip(view.strides, view.shape, strict=True)]
    return simplified(view.offset * view.itemsize, view.itemsize, axes)


def reached_bytes(views: Iterable[View]) -> int:
    return Counter().union({footprint_of(view) for view in views if 0 not in view.shape})


class Counter:
    """Measures unions of footprints, and gives up after a fixed amount of work in all."""

    def __init__(self) -> None:
        self.steps_left = limits.MAX_OVERLAP_STEPS

    def union(self, footprints: Iterable[Footprint]) -> int:
        pieces = list({piece for footprint in footprints for piece in self._untangled(footprint)})
        if len(pieces) <= 1:
            return sum(piece.size for piece in pieces)
        try:
            return self._within(pieces, 0, max(piece.end for piece in pieces))
        except RecursionError:
            self._spend(self.steps_left + 1)
            raise

    def _spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            limit = limits.MAX_OVERLAP_STEPS
            raise Unreadable(f"its views interleave beyond the limit of {limit:,} steps of counting")

    def _untangled(self, footprint: Footprint) -> Iterator[Footprint]:
        """Split a footprint that overlaps itself into some that do not, by taking every nth repeat."""
        pending = [footprint]
        while pending:
            piece = pending.pop()
            index = piece.first_tangled_axis()
            if index is None:
                yield piece
                continue
            start, run, axes = piece
            stride, count = axes[index]
            to_clear = -(-Footprint(0, run, axes[:index]).end // stride)
            to_merge = axes[index - 1][0] // math.gcd(axes[index - 1][0], stride)
            step = min(to_merge if 1 < to_merge < to_clear else to_clear, count)
            self._spend(step * len(axes))
            for first in range(step):
                sparser = (stride * step, -((first - count) // step))
                thinned = (*axes[:index], sparser, *axes[index + 1 :])
                pending.append(simplified(start + first * stride, run, thinned))

    def _within(self, pieces: list[Footprint], low: int, high: int) -> int:
        """Count the union's bytes in [low, high).

        With a period that every outer stride divides, the range is a stack of rows, and rows differ only
        where a piece starts or ends. So one row of each kind is counted. Without one, the longest stride
        is written out.
        """
        self._spend(len(pieces))
        runs = _merged_runs(((piece.start, piece.end) for piece in pieces if not piece.axes), low, high)
        strided = [piece for piece in pieces if piece.axes and piece.start < high and piece.end > low]
        if not strided or runs == [(low, high)]:
            return sum(end - start for start, end in runs)
        pieces = [Footprint(start, end - start) for start, end in runs] + strided
        strides = {piece.axes[-1][0] for piece in strided}
        period = 1
        for stride in strides:
            period = min(math.lcm(period, stride), high - low)
        if 2 * period <= high - low:
            return self._by_rows(pieces, low, high, period)
        self._foresee(strided, low, high)
        return self._within(list(self._written_out(pieces, max(strides), low, high)), low, high)

    def _foresee(self, strided: list[Footprint], low: int, high: int) -> None:
        """Give up at once if the strides that stand in the way of a period are too much to write out."""
        period, fitting = 1, set()
        for stride in sorted({piece.axes[-1][0] for piece in strided}):
            if 2 * (period := math.lcm(period, stride)) > high - low:
                break
            fitting.add(stride)
        repeats = sum(len(_repeats(one, low, high)) for one in strided if one.axes[-1][0] not in fitting)
        if 2 * repeats > self.steps_left:  # each takes a step to write, and one to count
            self._spend(2 * repeats)

    def _by_rows(self, pieces: list[Footprint], low: int, high: int, period: int) -> int:
        entering, leaving = defaultdict(list), defaultdict(list)
        changes = set()
        for piece in pieces:
            first = (max(piece.start, low) - low) // period
            last = (min(piece.end, high) - 1 - low) // period
            entering[first].append(piece)
            leaving[last + 1].append(piece)
            changes |= {first, first + 1, last, last + 1}
        total = 0
        active: set[Footprint] = set()
        for row, next_row in pairwise(sorted(changes)):
            active.difference_update(leaving.get(row, ()))
            active.update(entering.get(row, ()))
            if active:
                start = low + row * period
                total += (next_row - row) * self._within(list(active), start, min(start + period, high))
        return total

    def _written_out(self, pieces: list[Footprint], stride: int, low: int, high: int) -> Iterator[Footprint]:
        for piece in pieces:
            if not piece.axes or piece.axes[-1][0] != stride:
                yield piece
                continue
            self._spend(len(repeats := _repeats(piece, low, high)))
            for index in repeats:
                yield Footprint(piece.start + index * stride, piece.run, piece.axes[:-1])


def _repeats(piece: Footprint, low: int, high: int) -> range:
    """Return the indexes along the outer axis that can touch [low, high)."""
    stride, count = piece.axes[-1]
    return range(max((low - piece.start) // stride, 0), min((high - 1 - piece.start) // stride + 1, count))


def _merged_runs(runs: Iterable[tuple[int, int]], low: int, high: int) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(runs):
        start, end = max(start, low), min(end, high)
        if merged and start <= merged[-1][1] and start < end:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif start < end:
            merged.append((start, end))
    return merged
