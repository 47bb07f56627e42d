"""Counts the Python objects that are more than plain data, which tells a leak of hooks from a log."""

import gc
import types
import weakref
from itertools import repeat

import torch

from memleak.probes.collector import Collector

# Code, and what keeps code or resources alive. Other objects are records of numbers and strings.
NOT_PLAIN = (
    *(types.FunctionType, types.MethodType, types.CellType, types.FrameType, types.GeneratorType, type),
    *(types.TracebackType, BaseException, weakref.ref, torch.Tensor, torch.nn.Module),
)


class NotPlainCounter:
    """Adds up the change in their number. It looks only at objects that are not frozen, to stay cheap."""

    def __init__(self) -> None:
        self._total = self._count = 0
        self._freezes = -1

    def skip(self) -> None:
        """Leave out what has changed since the last reading."""
        self._count = sum(map(issubclass, map(type, gc.get_objects()), repeat(NOT_PLAIN)))
        self._freezes = Collector.freezes

    def read(self) -> int | None:
        """Return the total, or None if there is no last reading whose objects can still be seen."""
        before, is_comparable = self._count, self._freezes == Collector.freezes
        self.skip()
        self._total += self._count - before if is_comparable else 0
        return self._total if is_comparable else None
