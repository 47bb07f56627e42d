"""Lets torch's backward threads come to rest before the interpreter ends.

Such a thread takes the GIL to free its last task, after `backward` has returned. If Python is finalizing by
then, the process aborts. On a few busy cores, a script that ends in `backward` often does.
"""

import contextlib
import time
from pathlib import Path

_MOST_SECONDS = 2  # a daemon thread may never stop calling `backward`


def wait_for_backward_threads() -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    while any(map(_is_busy_with_backward, Path("/proc/self/task").iterdir())) and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_busy_with_backward(thread: Path) -> bool:
    """Reading releases the GIL, so a thread that was waiting for it shows as running."""
    with contextlib.suppress(OSError):  # it has just ended
        name, _, fields = (thread / "stat").read_bytes().rpartition(b") ")
        return b"(pt_autograd" in name and not fields.startswith(b"S")
    return False
