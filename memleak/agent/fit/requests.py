"""Finds the least room that a job needs, by giving its requests to torch's allocator again in ever less room.

The bytes that a run reserved say little: the allocator keeps as much cache as it has room for.
"""

import ctypes
import functools
import os
import pickle
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import wrapt

from memleak.agent.probes.allocator_settings import allocator_settings, set_allocator_settings
from memleak.agent.probes.cuda_events import compiler_flags
from memleak.agent.supervised import open_capture
from memleak.capture.fit_runs import Account, Length
from memleak.capture.folder import Folder
from memleak.capture.records import Plan
from memleak.emulator import capacity
from memleak.system.native.cache import declare, load_library

_PAGE = 2 << 20  # the allocator takes no less from a card
_PRECISION = 0.004


@functools.cache
def _library() -> Any:
    library = load_library(Path(__file__).with_suffix(".cpp"), compiler_flags)
    declare(library, ["size", "stream_count"])
    declare(library, ["copy"], ctypes.c_void_p, ctypes.c_int64)
    declare(library, ["replay"], ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p)
    return library


class Requests:
    """Create it as CUDA starts."""

    def __init__(self) -> None:
        self._sizes = [0]  # of the record, after each step
        _library().memleak_attach()
        for name in ("_cuda_emptyCache", "_accelerator_emptyCache"):
            if hasattr(torch._C, name):
                wrapt.wrap_function_wrapper(torch._C, name, _empty_cache)

    def after_step(self, step: int) -> None:
        self._sizes += [_library().memleak_size()] * (step + 1 - len(self._sizes))

    def save(self, path: Path) -> bool:
        """Write the requests of each step, and those that came after. Return whether the record has any."""
        if size := _library().memleak_size():
            _library().memleak_copy(buffer := ctypes.create_string_buffer(size), size)
            data = buffer.raw
            steps = [data[start:end] for start, end in pairwise([*self._sizes, size])]
            path.write_bytes(pickle.dumps((steps, _library().memleak_stream_count(), allocator_settings())))
        return bool(size)


def requests_of(steps: list[bytes], length: Length | int) -> bytes:
    """Return those of so many steps. A shorter run goes on as it ended, if it had begun to repeat."""
    if isinstance(length, Length):
        return b"".join(steps)
    whole = steps[:-1]
    repeats = length - len(whole) if len(whole) > 1 and whole[-1] == whole[-2] else 0
    return b"".join([*whole[:length], *whole[-1:] * repeats])


def _empty_cache(call: Callable[..., None], _: object, arguments: Any, keywords: Any) -> None:
    _library().memleak_note_empty_cache()
    call(*arguments, **keywords)


def replay(
    plan: Plan, folder: Folder, path: Path, length: Length | int, bounds: tuple[int, int], out: Path
) -> None:
    """The task of a process that finds the room. Its account has that as `highest`, or else 0.

    `bounds` has the peak and the room of the run. The result is within that room if the requests are.
    """
    capture = open_capture(plan, folder)
    capture.pause(True)
    capacity.start_fit(grows=False, bytes_per_communicator=0)
    steps, stream_count, settings = pickle.loads(path.read_bytes())
    requests, most, (peak, room) = requests_of(steps, length), torch.cuda.mem_get_info()[1], bounds
    set_allocator_settings(settings)
    streams = (ctypes.c_void_p * stream_count)(
        *(torch.cuda.Stream().cuda_stream for _ in range(stream_count))
    )

    def runs_in(size: int) -> bool:
        capacity.set_limit(size)
        return bool(_library().memleak_replay(requests, len(requests), streams))

    # More room does not always help, so the room itself decides on which side to look.
    low, high = (peak, min(room, most)) if runs_in(room) else (max(peak, room), most)
    Account(highest=least_room(runs_in, low, high) or 0).write(out, 0)
    capture.finish()
    os._exit(0)


def least_room(runs_in: Callable[[int], bool], too_little: int, most: int) -> int | None:
    """Go up in growing strides until it runs, and then halve the last stride."""
    low = too_little // _PAGE
    stride = finest = max(1, int(low * _PRECISION))
    while not runs_in(_PAGE * (high := min(low + stride, most // _PAGE))):
        if high == most // _PAGE:
            return None
        low, stride = high, 2 * stride
    while high - low > finest:
        middle = (low + high) // 2
        low, high = (low, middle) if runs_in(_PAGE * middle) else (middle, high)
    return _PAGE * high
