"""Counts the Python objects that are more than plain data, which tells a leak of hooks from a log."""

import types
import weakref
from itertools import repeat

import torch

from memleak.agent.probes.collector import Collector, unfrozen_objects

# Code, and what keeps code or resources alive. Other objects are records of numbers and strings.
NOT_PLAIN = (
    *(types.FunctionType, types.MethodType, types.CellType, types.FrameType, types.GeneratorType, type),
    *(types.TracebackType, BaseException, weakref.ref, torch.Tensor, torch.nn.Module),
)


def count_not_plain() -> int:
    return sum(map(issubclass, map(type, unfrozen_objects()), repeat(NOT_PLAIN)))


class NotPlainCounter:
    """Adds up the change in their number. It looks only at objects that are not frozen, to stay cheap."""

    def __init__(self) -> None:
        self._total = self._count = 0
        self._freezes = -1

    def skip(self) -> None:
        """Leave out what has changed since the last reading."""
        self._count, self._freezes = count_not_plain(), Collector.freezes

    def leave_out(self, own: int) -> None:
        """Leave out so many objects, which memleak has made since the last reading."""
        self._count += own

    def read(self) -> int | None:
        """Return the total, or None if there is no last reading whose objects can still be seen."""
        before, is_comparable = self._count, self._freezes == Collector.freezes
        self.skip()
        self._total += self._count - before if is_comparable else 0
        return self._total if is_comparable else None
