"""Exact tensor bytes on the CPU, from the counting allocator."""

import atexit
import ctypes
import struct
import sys
import traceback
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from memleak.agent.probes.base import Ages, Counters, TensorProbe
from memleak.system.native.cache import declare, load_library
from memleak.system.native.compiler import BuildError
from memleak.system.native.installation import installed_torch
from memleak.system.stacks import Block, Stack

_SOURCE = Path(__file__).with_name("counting_allocator.cpp")
_TRIAL_BYTES = 1237
# The allocator's `Layout` on 64-bit CPython with a GIL. A cframe or an owner of 0 means that there is none.
_FRAME_LAYOUTS = {
    (3, 10): (0, 24, 24, 32, 96, 0, 0, 0),
    (3, 11): (56, 8, 48, 32, 56, 69, 184, 168),
    (3, 12): (56, 0, 8, 0, 56, 70, 192, 176),
    (3, 13): (0, 72, 8, 0, 56, 70, 200, 184),
    (3, 14): (0, 72, 8, 0, 56, 74, 208, 192),
}


class HostTensorProbe(TensorProbe):
    """The CPU's probe, whichever way it counts."""

    device = "cpu"

    @abstractmethod
    def adopt(self, storage: torch.UntypedStorage) -> None:
        """Count a storage that is older than the probe. Unseen, its replacement would look like growth."""

    @abstractmethod
    def disown(self, storage: torch.UntypedStorage) -> None:
        """Stop counting a storage that stands in for another device's memory."""

    def passing_on_errors(self, callback: Callable[..., None]) -> Callable[..., None]:
        """Return it as a callback for the cycle collector whose exceptions are not lost, where possible."""
        return callback

    def uninstall(self) -> None:
        """Give torch its own allocator back."""


class CountingProbe(HostTensorProbe):
    name = "counting-allocator"

    def __init__(self) -> None:
        super().__init__()
        self._library = library = load_library(_SOURCE, lambda: [*installed_torch().flags("c10"), "-ldl"])
        number, pointer = ctypes.c_int64, ctypes.c_void_p
        declare(library, ["freed_here", "allocations"])
        declare(library, ["oldest_since"], number)
        declare(library, ["adopt", "disown"], pointer)
        declare(library, ["try_layout"], pointer, pointer, number)
        declare(library, ["bytes_by_stack", "bytes_at_peak"], pointer, number)
        declare(library, ["blocks"], pointer, number, pointer, number)
        declare(library, ["stack"], pointer, number, number, pointer)
        if not library.memleak_install():
            raise BuildError("another CPU allocator has taken torch's place")
        library.memleak_built_in.restype = ctypes.py_object
        self._read_counters: Callable[[bool], Counters] = library.memleak_built_in(0)
        self._end_step: Callable[[], Ages] = library.memleak_built_in(1)
        self.repeat_step = library.memleak_built_in(2)
        self._stacks: dict[int, Stack] = {}
        if not self._counts_exactly():
            library.memleak_uninstall()
            raise BuildError(f"it miscounted a test tensor, so torch {torch.__version__}'s internals differ")
        self.stack_reader = library.memleak_current_stack  # a C function that gives a number for `stack`
        self.frame_layout = _FRAME_LAYOUTS[sys.version_info[:2]] if self._reads_frames() else (0,) * 8
        if not any(self.frame_layout):
            self.caveat = "CPU tensors have no allocation sites: memleak cannot read this Python's frames."
        atexit.register(library.memleak_set_layout, None)  # Python is about to free daemon threads' frames

    def _reads_frames(self) -> bool:
        """Give the allocator this Python's layout, which it tries on the present stack."""
        layout = _FRAME_LAYOUTS.get(sys.version_info[:2])
        if layout is None or "t" in sys.abiflags or sys.maxsize < 2**32:
            return False
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        callers = b"".join(struct.pack("Pq", id(frame.f_code), frame.f_lasti) for frame in frames)
        return bool(self._library.memleak_try_layout(struct.pack("8q", *layout), callers, len(frames)))

    def _counts_exactly(self) -> bool:
        """Try both of torch's ways to its allocator. Other threads do not disturb this thread's frees."""
        with torch._C._DisableTorchDispatch():
            for allocate in (partial(torch.empty, dtype=torch.uint8), torch.UntypedStorage):
                trial, before = allocate(_TRIAL_BYTES, device="cpu"), self.freed_bytes()
                del trial
                if self.freed_bytes() - before != _TRIAL_BYTES:
                    return False
        return True

    def _take_reading(self, reset_peak: bool) -> Counters:
        return self._read_counters(reset_peak)

    def end_step(self) -> Ages:
        return self._end_step()

    def oldest_since(self, first: int) -> int:
        return int(self._library.memleak_oldest_since(first))

    def passing_on_errors(self, callback: Callable[..., None]) -> Callable[..., None]:
        wrap = self._library.memleak_passing_on_errors
        wrap.argtypes, wrap.restype = [ctypes.py_object], ctypes.py_object
        return wrap(callback)  # type: ignore[no-any-return]

    def report_to(self, observer: object) -> None:
        """Have a C function called for each allocation and free."""
        self._library.memleak_report_to(observer)

    def host_bytes(self) -> int:
        return self._read_counters(False)[0]

    def freed_bytes(self) -> int:
        return int(self._library.memleak_freed_here())

    def allocations(self) -> int:
        return int(self._library.memleak_allocations())

    def uninstall(self) -> None:
        atexit.unregister(self._library.memleak_set_layout)
        self._library.memleak_set_layout(None)
        self._library.memleak_uninstall()

    def blind_spot(self) -> str | None:
        return None if self._library.memleak_is_installed() else "Another CPU allocator replaced memleak's."

    def adopt(self, storage: torch.UntypedStorage) -> None:
        self._library.memleak_adopt(storage._cdata)

    def disown(self, storage: torch.UntypedStorage) -> None:
        self._library.memleak_disown(storage.data_ptr())

    def _set_tracing(self, on: bool) -> None:
        self._library.memleak_set_tracing(on)
        self._stacks = {}

    def blocks(self) -> list[Block]:
        return self.blocks_from(lambda stack: True)

    def blocks_from(self, is_wanted: Callable[[Stack], bool]) -> list[Block]:
        sizes = fetch(self._library.memleak_bytes_by_stack)
        wanted = bytes(
            bool(size or not number) and is_wanted(self.stack(number)) for number, size in enumerate(sizes)
        )
        numbers = fetch(self._library.memleak_blocks, wanted, len(wanted))
        rows = zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True)
        return [Block(address, size, self.stack(stack)) for address, size, stack in rows]

    def bytes_by_stack(self) -> dict[Stack, int]:
        return self._by_stack(fetch(self._library.memleak_bytes_by_stack))

    def bytes_at_peak(self) -> dict[Stack, int]:
        return self._by_stack(fetch(self._library.memleak_bytes_at_peak))

    def _by_stack(self, sizes: list[int]) -> dict[Stack, int]:
        totals: dict[Stack, int] = {}
        for number, size in enumerate(sizes):
            if size:  # code that is compiled again gives equal stacks under new numbers
                stack = self.stack(number)
                totals[stack] = totals.get(stack, 0) + size
        return totals

    def stack(self, number: int) -> Stack:
        if (stack := self._stacks.get(number)) is None:
            codes: list[Any] = []  # the library fills it
            rows = zip(fetch(self._library.memleak_stack, number, id(codes)), codes, strict=True)
            stack = tuple((code.co_filename, line, code.co_name) for line, code in rows)
        return self._stacks.setdefault(number, stack)


def fetch(function: Any, *arguments: int | bytes) -> list[int]:
    room = 512  # powers of two only: ctypes keeps a class for every array length
    while True:
        buffer = (ctypes.c_int64 * room)()
        count = function(buffer, room, *arguments)
        if count <= room:
            return buffer[:count]
        room = 1 << count.bit_length()
