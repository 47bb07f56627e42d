"""Lets a benchmark leave no process and no temporary file behind, however it is stopped."""

import signal
import sys

from memleak.supervisor.fork_server import adopt_orphans

SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def clean_up_on_signals() -> None:
    """SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that the `finally` blocks run."""
    adopt_orphans()
    for number in SIGNALS:
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
