"""Tells a refused workspace of a convolution, which torch gets over, from a card that is full."""

import ctypes
import functools
import os
from pathlib import Path

from memleak.system.native.symbols import WORKSPACE_FUNCTIONS, find_functions

_MOST_FRAMES = 128  # between here and the allocator's caller lie the observer and Python's own


def is_workspace_refusal() -> bool:
    """Return whether torch will try a smaller workspace next. Call it in an out-of-memory observer.

    The C++ stack says so, on a real card as on an emulated one. With a stripped torch the answer is no.
    """
    functions = _workspace_functions()
    if not functions:
        return False
    frames = (ctypes.c_size_t * _MOST_FRAMES)()
    count = ctypes.CDLL(None).backtrace(frames, _MOST_FRAMES)
    return any(address in function for address in frames[:count] for function in functions)


@functools.cache
def _workspace_functions() -> list[range]:
    import torch

    path = Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"
    try:
        library = ctypes.CDLL(str(path), os.RTLD_NOLOAD)
        functions = find_functions(path, WORKSPACE_FUNCTIONS)
    except (OSError, AttributeError):  # not Linux, or not laid out as pip does it
        return []
    base = ctypes.c_size_t.from_address(library._handle).value  # a handle is a `link_map`, which starts so
    return [range(base + function.start, base + function.stop) for function in functions]
