"""Bytes in use in the C heap and in Python's own pools."""

import contextlib
import ctypes
import functools
import re
import sys
from collections.abc import Callable

import torch

from memleak.agent.probes import registry

_TRIAL_BYTES = 1 << 20
_TYPICAL_OBJECT_BYTES = 64
_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _MALLINFO_FIELDS.split()]


@functools.cache
def _mallinfo() -> Callable[[], _Mallinfo]:
    read = ctypes.PyDLL(None).mallinfo2
    read.restype = _Mallinfo
    return read


def count_holes() -> int:
    """Return the number of free chunks in glibc's heap, which stays small under another allocator."""
    try:
        info = _mallinfo()()
    except AttributeError:  # before glibc 2.33
        return 0
    return int(info.ordblks + info.smblks)


def _glibc(_: ctypes.PyDLL) -> Callable[[], int]:
    read = _mallinfo()

    def in_use() -> int:
        info = read()
        return int(info.uordblks + info.hblkhd)

    return in_use


def _jemalloc(library: ctypes.PyDLL) -> Callable[[], int]:
    control, value, size, none = library.mallctl, ctypes.c_uint64(), ctypes.c_size_t(8), ctypes.c_size_t(0)

    def in_use() -> int:
        control(b"thread.tcache.flush", None, None, None, none)  # cached blocks count as allocated
        control(b"epoch", None, None, ctypes.byref(value), size)  # which brings the statistics up to date
        control(b"stats.allocated", ctypes.byref(value), ctypes.byref(size), None, none)
        return value.value

    return in_use


def _tcmalloc(library: ctypes.PyDLL) -> Callable[[], int]:
    read, value = library.MallocExtension_GetNumericProperty, ctypes.c_size_t()

    def in_use() -> int:
        read(b"generic.current_allocated_bytes", ctypes.byref(value))
        return value.value

    return in_use


def _sees(in_use: Callable[[], int], allocate: Callable[[int], object]) -> bool:
    for _ in range(3):  # another thread's free can hide one trial
        before, _kept = in_use(), allocate(_TRIAL_BYTES)
        if in_use() - before >= _TRIAL_BYTES // 2:
            return True
        del _kept
    return False


def _malloc_reader() -> Callable[[], int] | None:
    """A preloaded allocator takes malloc's place, so the reader is the one that sees a trial block."""
    for reader_of in (_jemalloc, _tcmalloc, _glibc):
        with contextlib.suppress(AttributeError):  # it is not loaded
            if _sees(in_use := reader_of(ctypes.PyDLL(None)), bytearray):
                return in_use
    return None


@functools.cache
def native_heap_reader() -> Callable[[], int] | None:
    """Return a reader of malloc's bytes less those of tensors, or None where the allocator cannot say."""
    if (in_use := _malloc_reader()) is None:
        return None
    if not _sees(in_use, lambda size: torch.UntypedStorage(size, device="cpu")):  # this torch brings mimalloc
        return in_use

    def without_tensors() -> int:
        probes = registry.probes_in_use()
        for _ in range(3):  # another thread may allocate between the two counters
            tensors = sum(probe.host_bytes() for probe in probes)
            total = in_use()
            if tensors == sum(probe.host_bytes() for probe in probes):
                break
        return total - tensors

    return without_tensors


@functools.cache
def python_heap_reader() -> Callable[[], int]:
    """Return a reader of the bytes in Python objects of up to 512 bytes. Larger ones lie in the C heap."""
    libc, write_statistics = ctypes.PyDLL(None), ctypes.pythonapi["_PyObject_DebugMallocStats"]
    libc.fmemopen.restype = ctypes.c_void_p
    text = ctypes.create_string_buffer(16384)
    pattern = re.compile(rb"bytes in allocated blocks\s*=\s*([\d,]+)")

    def read() -> int:
        # The interpreter offers this figure only as a printed table.
        stream = ctypes.c_void_p(libc.fmemopen(text, ctypes.c_size_t(len(text) - 1), b"w"))
        write_statistics(stream)
        libc.fclose(stream)
        found = pattern.search(text.value)
        return int(found[1].replace(b",", b"")) if found else sys.getallocatedblocks() * _TYPICAL_OBJECT_BYTES

    return read
