"""The words for a fault of memleak's own, which ends the measuring and never the script."""

import contextlib
import logging
import os

from memleak.system.errors import UsageError
from memleak.system.text import printable


def describe_fault(error: Exception) -> str:
    """Return the cause as a clause. `--verbose` shows its traceback."""
    logging.getLogger("memleak").debug("a fault:", exc_info=error)
    if isinstance(error, OSError) and error.strerror:
        return f"memleak could not use its temporary files ({error.strerror})"
    text = printable(error, 200).rstrip(".")
    is_worded = isinstance(error, UsageError | ConnectionError)
    return text if is_worded else f"of an error in memleak itself ({type(error).__name__}: {text})"


def announce_fault(fault: str) -> None:
    with contextlib.suppress(OSError):  # the script may have replaced sys.stderr with a file of its own
        os.write(2, os.fsencode(f"memleak: Measuring stops here, because {fault}. The script continues.\n"))
