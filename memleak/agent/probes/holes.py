"""Fills the small holes in glibc's heap, since each reading of the heap visits every one of them.

Aligning a tensor leaves a hole of a few dozen bytes beside it. The holes lie in pages that are in use anyway.
"""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

from memleak.agent.probes.heap import count_holes
from memleak.system.native.cache import declare, load_library
from memleak.system.native.compiler import BuildError

_WORTH_FILLING = 2**14  # take about half a millisecond to visit
_ROUNDS = 3  # a hole has room for up to this many of malloc's smallest chunks


@functools.cache
def _library() -> ctypes.PyDLL | None:
    try:
        library = load_library(Path(__file__).with_suffix(".cpp"), list)
    except BuildError:
        return None
    declare(library, ["take"], ctypes.c_int64)
    return library


class FilledHoles(contextlib.ExitStack):
    """Keeps them filled until it is closed."""

    def fill(self) -> None:
        for _ in range(_ROUNDS):
            if (count := count_holes()) < _WORTH_FILLING or not (library := _library()):
                return
            library.memleak_take(count)
            self.callback(_give_back, library, os.getpid())


def _give_back(library: ctypes.PyDLL, pid: int) -> None:
    if os.getpid() == pid:  # a forked child would copy each of those pages
        library.memleak_give_back()
