"""The emulated card in a run of `fit`, where it grows as far as the job needs."""

import ctypes
import functools
from typing import Any


@functools.cache
def _driver() -> Any:
    driver = ctypes.CDLL(None)
    driver.memleak_emulator_start_fit.argtypes = [ctypes.c_bool, ctypes.c_size_t]
    driver.memleak_emulator_set_limit.argtypes = [ctypes.c_size_t]
    driver.memleak_emulator_highest_bytes.restype = ctypes.c_size_t
    driver.memleak_emulator_communicator_bytes.restype = ctypes.c_size_t
    return driver


def start_fit(*, grows: bool, bytes_per_communicator: int) -> None:
    """Take up the card that the environment now names. Call it before CUDA starts."""
    _driver().memleak_emulator_start_fit(grows, bytes_per_communicator)


def set_limit(size: int) -> None:
    _driver().memleak_emulator_set_limit(size)


def highest_bytes() -> int:
    """Return the most that the fullest card has held, with the room for communicators."""
    return int(_driver().memleak_emulator_highest_bytes())


def communicator_bytes() -> int:
    return int(_driver().memleak_emulator_communicator_bytes())
