"""Keeps a search of the heap apart from the program's other threads."""

import contextlib
import opcode
import os
import resource
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

_TURN_SECONDS = 0.25
_SURE_SECONDS = 0.0002  # for which a look at the other threads holds
_ATTRIBUTE_CHANGES = (opcode.opmap["STORE_ATTR"], opcode.opmap["DELETE_ATTR"])
_last_look = (0.0, 0)  # its time, and how often its thread had slept
_intervals: list[float] = []  # as each search that is under way found it
own_threads: set[int] = set()  # memleak's, which run nothing of the program


def program_thread() -> int:
    """Return this thread or, if it is memleak's own, the main one."""
    thread = threading.get_ident()
    return (threading.main_thread().ident or thread) if thread in own_threads else thread


@contextlib.contextmanager
def others_held() -> Iterator[None]:
    """Let the other threads have the GIL only now and then.

    A search keeps alive what it has seen, so a thread that went on stepping would need its memory twice.
    """
    _intervals.append(sys.getswitchinterval())
    try:
        sys.setswitchinterval(max(_intervals[0], _TURN_SECONDS))
        yield
    finally:
        _restore_interval()


def _restore_interval() -> None:
    if _intervals:
        sys.setswitchinterval(_intervals.pop() + 5e-7)  # Python rounds it down to microseconds


def _forget_others() -> None:
    """A forked child has neither memleak's threads nor their searches."""
    own_threads.clear()
    while _intervals:
        _restore_interval()


os.register_at_fork(after_in_child=_forget_others)


def frames_in_backward() -> list[FrameType]:
    """Return the innermost frame of each other thread that has started a backward pass."""
    frames = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    return [
        innermost
        for innermost in frames
        if any(one.f_code.co_name == "_engine_run_backward" for one, _ in traceback.walk_stack(innermost))
    ]


def _is_dropping_gradient(frame: FrameType) -> bool:
    code = frame.f_code
    return "grad" in code.co_names and code.co_code[frame.f_lasti] in _ATTRIBUTE_CHANGES


def wait_for_autograd(seconds: float) -> bool:
    """Say whether no other thread is in a backward pass, or in `tensor.grad = None`.

    Both let go of the GIL while they still point to a tensor that is being freed, and reading that crashes.
    """
    global _last_look
    start = time.monotonic()
    # To lose the GIL is to sleep. gVisor does not count that, so a look also holds only for a moment.
    while start - _last_look[0] > _SURE_SECONDS or _sleeps() != _last_look[1]:
        look, own = (time.monotonic(), _sleeps()), threading.get_ident()
        others = (frame for thread, frame in sys._current_frames().items() if thread != own)
        if not (any(map(_is_dropping_gradient, others)) or frames_in_backward()):
            _last_look = look
            if look[1] == _sleeps():
                break
        elif time.monotonic() - start >= seconds:
            return False
        else:
            time.sleep(0.001)
    return True


def _sleeps() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
