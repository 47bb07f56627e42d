"""Control of Python's cycle collector."""

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: list[object] = []  # that found it enabled
_thresholds = [0, 0]  # the usual one, and that of a collection that is postponed
_MARGIN = 100  # objects, which a thread may make between two pauses


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Hold off collections, which would scan the millions of objects of a search again and again."""
    if not gc.isenabled():
        yield
        return
    _pauses.append(None)
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        del _pauses[-1:]


@contextlib.contextmanager
def collections_left_to_others() -> Iterator[None]:
    """Start none on this thread, also just afterwards. A finalizer may only work on the program's threads."""
    with collector_paused():
        try:
            yield
        finally:
            postpone_collection()


def postpone_collection() -> None:
    """If one is about to start, let as many more objects be made first as come between any two."""
    threshold, count = gc.get_threshold()[0], gc.get_count()[0]
    if threshold and count + _MARGIN > threshold:
        if _restore_threshold not in gc.callbacks:
            _thresholds[0] = threshold
            gc.callbacks.append(_restore_threshold)
        _thresholds[1] = count + max(_thresholds[0], _MARGIN)
        gc.set_threshold(_thresholds[1])


def _restore_threshold(*_: object) -> None:
    gc.callbacks.remove(_restore_threshold)
    if gc.get_threshold()[0] == _thresholds[1]:  # or the program has chosen another
        gc.set_threshold(_thresholds[0])


def _resume_in_child() -> None:
    """The thread that would have ended the pause is not forked."""
    if _pauses:
        gc.enable()
        _pauses.clear()


os.register_at_fork(after_in_child=_resume_in_child)
