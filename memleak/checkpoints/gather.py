"""Read strided bytes from a file in pieces of bounded size."""

import hashlib
from collections.abc import Iterator
from itertools import accumulate
from operator import mul
from typing import IO

from memleak.checkpoints.footprint import Footprint
from memleak.checkpoints.streams import CHUNK_BYTES, read_chunks, read_exactly

_SEEK_BYTES = 8192  # a gap that is quicker to skip than to read


def gather(stream: IO[bytes], part: Footprint) -> Iterator[bytes]:
    """Yield the footprint's runs in order, with its last axis outermost."""
    start, run, axes = part
    if not axes:
        yield from read_chunks(stream, start, run)
        return
    stride, count = axes[-1]
    row = Footprint(start, run, axes[:-1])
    largest = max(stride, row.size, row.end - start)
    if largest > CHUNK_BYTES or stride - (row.end - start) > _SEEK_BYTES:
        for index in range(count):
            yield from gather(stream, row._replace(start=start + index * stride))
        return
    rows_at_once = CHUNK_BYTES // largest
    for first in range(0, count, rows_at_once):
        rows = Footprint(0, run, (*row.axes, (stride, min(rows_at_once, count - first))))
        yield _picked(read_exactly(stream, start + first * stride, rows.end), rows)


def digest(stream: IO[bytes], part: Footprint) -> bytes:
    running = hashlib.sha256()
    for chunk in gather(stream, part):
        running.update(chunk)
    return running.digest()


def _picked(data: bytes, part: Footprint) -> bytes:
    """Slice along the longest axis, so that Python loops over as little as it can."""
    axes = [(1, part.run), *part.axes]
    *steps, size = accumulate((count for _, count in axes), mul, initial=1)
    longest = max(range(len(axes)), key=lambda index: axes[index][1] * (8 if index == 0 else 1))
    (stride, count), step = axes.pop(longest), steps.pop(longest)
    corners = [(0, 0)]
    for (other_stride, other_count), other_step in zip(axes, steps, strict=True):
        corners = [(a + i * other_stride, b + i * other_step) for a, b in corners for i in range(other_count)]
    picked = bytearray(size)
    for source, target in corners:
        picked[target : target + count * step : step] = data[source : source + count * stride : stride]
    return bytes(picked)
