"""Looks into the memory of arrays, where no allocator tells how it is used."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from memleak.agent.diagnosis.walk import is_array
from memleak.agent.probes.tensors import is_tensor, storages_of

_LIBC = ctypes.PyDLL(None)
_LIBC.memmem.restype = ctypes.c_void_p
_LIBC.memmem.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t]
_LIBC.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
_SAMPLE_BYTES = 32  # too many to recur by chance


class Extent(NamedTuple):
    """Host memory. It may be read only while its owner is held."""

    address: int
    size: int


def extents_of(thing: Any) -> list[Extent]:
    if is_tensor(thing):
        return [
            Extent(one.data_ptr(), one.nbytes()) for one in storages_of(thing) if one.device.type == "cpu"
        ]
    if is_array(thing):
        array = sys.modules["numpy"].ndarray
        if array.flags.__get__(thing).owndata:
            return [Extent(array.ctypes.__get__(thing).data, array.nbytes.__get__(thing))]
    elif type(thing) is mmap.mmap:
        with contextlib.suppress(TypeError, ValueError):  # it is read-only, or closed
            return [Extent(ctypes.addressof(ctypes.c_char.from_buffer(thing)), len(thing))]
    return []


def resident_bytes(extent: Extent) -> int:
    offset = extent.address % mmap.PAGESIZE
    pages = bytes(-(-(offset + extent.size) // mmap.PAGESIZE))  # the kernel fills it
    if _LIBC.mincore(extent.address - offset, offset + extent.size, pages):
        return extent.size
    return min(extent.size, (len(pages) - pages.count(0)) * mmap.PAGESIZE)


def samples_of(extent: Extent) -> list[bytes]:
    """Return some bytes from its start, its middle and its end."""
    last = extent.size - _SAMPLE_BYTES
    return [
        ctypes.string_at(extent.address + at, _SAMPLE_BYTES) for at in (0, last // 16 * 8, last) if last > 0
    ]


def has_any(extent: Extent, samples: Sequence[bytes]) -> bool:
    return any(_LIBC.memmem(*extent, sample, len(sample)) for sample in samples)
