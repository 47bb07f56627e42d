"""Control of Python's cycle collector."""

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: list[object] = []  # that found it enabled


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


def _resume_in_child() -> None:
    """The thread that would have ended the pause is not forked."""
    if _pauses:
        gc.enable()
        _pauses.clear()


os.register_at_fork(after_in_child=_resume_in_child)
