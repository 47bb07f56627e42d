"""Standard streams that may be closed, full or unread, without that costing a run its files or exit code."""

import io
import os
import select
import sys
from typing import Any


class _Forgiving(io.FileIO):
    """Drops all that is written after the first failure."""

    has_failed = False

    def write(self, data: Any) -> int:
        while not self.has_failed:
            try:
                if (written := super().write(data)) is not None:
                    return written
                select.select([], [self], [])  # another program has made it non-blocking
            except OSError as error:
                self.has_failed = True
                # A reader that has left, as `head` does, wants no more.
                if self.fileno() == 1 and not isinstance(error, BrokenPipeError):
                    print(f"memleak: Cannot write to standard output: {error.strerror}.", file=sys.stderr)
        return len(data)


def guard_standard_streams() -> None:
    # The number of a closed stream would go to the next file that is opened, and that would get its output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        old = getattr(sys, name)
        if old is getattr(sys, f"__{name}__"):  # one that a caller has replaced is the caller's
            raw = _Forgiving(descriptor, "w", closefd=False)
            encoding = old.encoding if old else "utf-8"
            new = io.TextIOWrapper(io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=True)
            setattr(sys, name, new)
