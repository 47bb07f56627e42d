"""What torch's operators do with blocks, from operators.cpp. Each observer slows them until it is closed."""

import contextlib
import ctypes
import functools
import time
from pathlib import Path
from typing import Any

import torch

from memleak.agent.probes.cpu import fetch
from memleak.system.native.cache import declare, load_library
from memleak.system.native.compiler import BuildError
from memleak.system.native.installation import installed_torch

_ORIGINS, _USES, _BACKWARD = range(3)
_SLOTS = {"sim": 0, "cpu": 1}  # the GPUs follow
_MOST_GPUS = 126
next_node = torch._C._autograd._get_sequence_nr  # the number that this thread's next autograd node will have


_load_seconds: list[float] = []


@functools.cache
def _library() -> Any:
    start = time.monotonic()
    try:
        source = Path(__file__).with_suffix(".cpp")
        library = load_library(source, lambda: [*installed_torch().flags("c10", "torch_cpu"), "-O1"])
    except BuildError:
        return None
    finally:
        _load_seconds.append(time.monotonic() - start)
    number = ctypes.c_int64
    declare(library, ["open", "close", "is_used", "has_run"], number)
    declare(library, ["end_step", "fresh"], ctypes.c_void_p, number)
    declare(library, ["watch_nodes"], number, number)
    library.memleak_install()
    return library


def load_seconds() -> float:
    """Return how long the library took to load or build, which is no cost of any one measurement."""
    return sum(_load_seconds)


def can_observe() -> bool:
    """The first call on a machine builds the library."""
    return _library() is not None


class _Observer(contextlib.ExitStack):
    def __init__(self, interest: int) -> None:
        super().__init__()
        self._library = _library()
        self._library.memleak_open(interest)
        self.callback(self._library.memleak_close, interest)


class FreshBytes(_Observer):
    """Totals the live blocks that were seen to be made, and not from a block that they then replaced."""

    def __init__(self) -> None:
        super().__init__(_ORIGINS)
        self._totals = (ctypes.c_int64 * (len(_SLOTS) + _MOST_GPUS))()

    def end_step(self) -> None:
        self._library.memleak_end_step(self._totals, len(self._totals))

    def addresses(self) -> set[int]:
        return set(fetch(self._library.memleak_fresh))

    def on(self, device: str) -> int:
        slot = _SLOTS[device] if device in _SLOTS else len(_SLOTS) + int(device.partition(":")[2])
        return int(self._totals[slot])


class Uses(_Observer):
    """The addresses of the blocks that operators were given."""

    def __init__(self) -> None:
        super().__init__(_USES)

    def __contains__(self, address: int) -> bool:
        return bool(self._library.memleak_is_used(address))


class BackwardPasses(_Observer):
    """Tells whether any of some autograd nodes is run."""

    def __init__(self, nodes: range) -> None:
        super().__init__(_BACKWARD)
        self._number = self._library.memleak_watch_nodes(nodes.start, nodes.stop)

    @property
    def has_run(self) -> bool:
        return bool(self._library.memleak_has_run(self._number))
