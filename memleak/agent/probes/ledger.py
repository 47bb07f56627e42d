"""Counts storages from Python, for probes that have no allocator to ask."""

import inspect
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from typing import ClassVar

import torch

from memleak.agent.probes.base import Ages, Reading, TensorProbe
from memleak.system.stacks import Block, Stack, stack_of


class Ledger(TensorProbe):
    """Follows each storage that it is shown until that storage is freed.

    It takes no lock: frees arrive from the garbage collector and in forked children, where one would hang.
    """

    observers: ClassVar[
        dict[str, Callable[[int, int], None]]
    ] = {}  # by device: given an address and a change

    def __init__(self) -> None:
        super().__init__()
        self._file = inspect.getfile(type(self))
        self._entries: dict[int, tuple[Block, weakref.ref[torch.UntypedStorage], int]] = {}
        self._step = self._turnover = 0
        self._by_birth: Counter[int] = Counter()  # live blocks
        self._live = self._peak = self._traced_peak = 0
        self._freed = threading.local()
        self._stacks: dict[Stack, Stack] = {}
        self._by_stack: Counter[Stack] = Counter()
        self._at_peak: dict[Stack, int] = {}
        self._peak_unsaved = False

    def enter(self, storage: torch.UntypedStorage) -> None:
        key, size = storage._cdata, storage.nbytes()
        known = self._entries.get(key)
        if known is not None and known[0].size == size:
            return
        stack: Stack = ()
        if self._tracers:
            stack = stack_of(sys._getframe(1))
            # What the probe itself called to do the operation is not the program's.
            stack = stack[max((i for i, frame in enumerate(stack) if frame[0] == self._file), default=0) :]
            stack = self._stacks.setdefault(stack, stack)
        self._live += size
        self._by_stack[stack] += size
        self._peak = max(self._peak, self._live)
        if self._tracers and self._live > self._traced_peak:
            self._traced_peak, self._peak_unsaved = self._live, True
        if observer := self.observers.get(self.device):
            observer(storage.data_ptr(), size)
        self.strike(key)  # a resized storage has both of its blocks for a moment
        if size:
            watcher = weakref.ref(storage, lambda _: self._on_free(key))
            self._entries[key] = (Block(storage.data_ptr(), size, stack), watcher, self._step)
            self._by_birth[self._step] += 1

    def strike(self, key: int) -> int:
        """Take a storage off the books and return its size."""
        if (entry := self._entries.pop(key, None)) is None:
            return 0
        self._save_peak()
        block, _, born = entry
        self._by_birth[born] -= 1
        if self._by_birth[born] <= 0:
            del self._by_birth[born]
            self._turnover += self._step - born
        self._live -= block.size
        if observer := self.observers.get(self.device):
            observer(block.address, -block.size)
        if block.stack in self._by_stack:
            self._by_stack[block.stack] -= block.size
        return block.size

    def _on_free(self, key: int) -> None:
        self._freed.total = self.freed_bytes() + self.strike(key)

    def _save_peak(self) -> None:
        if self._peak_unsaved:
            self._at_peak, self._peak_unsaved = self.bytes_by_stack(), False

    def _take_reading(self, reset_peak: bool) -> Reading:
        reading = Reading(self._live, self._peak, len(self._entries))
        if reset_peak:
            self._peak = self._live
        return reading

    def end_step(self) -> Ages:
        self._step += 1
        return len(self._by_birth), self._turnover, self._step

    def oldest_since(self, first: int) -> int:
        return self._step - min((born for born in list(self._by_birth) if born >= first), default=self._step)

    def host_bytes(self) -> int:
        return self._live

    def freed_bytes(self) -> int:
        return int(getattr(self._freed, "total", 0))

    def _set_tracing(self, on: bool) -> None:
        for key, (block, watcher, born) in list(self._entries.items()):
            if block.stack and key in self._entries:
                self._entries[key] = (block._replace(stack=()), watcher, born)
        self._stacks, self._by_stack, self._at_peak = {}, Counter(), {}
        self._traced_peak, self._peak_unsaved = 0, False

    def blocks(self) -> list[Block]:
        return [block for block, *_ in list(self._entries.values())]

    def bytes_by_stack(self) -> dict[Stack, int]:
        return {stack: size for stack, size in dict(self._by_stack).items() if stack and size > 0}

    def bytes_at_peak(self) -> dict[Stack, int]:
        self._save_peak()
        self._traced_peak = 0
        return self._at_peak
