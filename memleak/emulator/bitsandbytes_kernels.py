"""Gives bitsandbytes' operators, which are written in Python, their values."""

import ctypes
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt


def adapt_operators(_: ModuleType) -> None:
    """It registers its CUDA kernels after it has asked for a GPU, which is when operators are wrapped."""
    ctypes.CDLL(None).memleak_emulator_wrap_kernels()


def adapt_functions(functional: ModuleType) -> None:
    if hasattr(functional, "fill"):
        wrapt.wrap_function_wrapper(functional, "fill", _fill)


def _fill(original: Callable[..., None], _: None, given: tuple[Any, ...], named: dict[str, Any]) -> None:
    """A paged optimizer zeroes its state by a kernel that is no operator, which would make all unknown."""
    if len(given) == 2 and given[1] == 0 and getattr(given[0], "is_paged", False):
        ctypes.CDLL(None).cudaMemset(
            ctypes.c_void_p(given[0].data_ptr()), 0, ctypes.c_size_t(given[0].nbytes)
        )
    else:
        original(*given, **named)
