"""Keeps a search of the heap apart from the program's other threads."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

_TURN_SECONDS = 0.25
_SURE_SECONDS = 0.0002  # for which a look at the other threads holds
_looked_at = 0.0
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


def wait_for_backward(seconds: float) -> bool:
    """Say whether no other thread is in a backward pass, which changes its graph without the GIL."""
    global _looked_at
    start = time.monotonic()
    while start - _looked_at > _SURE_SECONDS:
        if not frames_in_backward():
            _looked_at = time.monotonic()
        elif time.monotonic() - start >= seconds:
            return False
        else:
            time.sleep(0.001)
    return True
