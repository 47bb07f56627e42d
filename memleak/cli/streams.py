"""Standard streams that may be closed, full or unread, without that costing a run its files or exit code."""

import contextlib
import os
import sys
from collections.abc import Iterator

import click

from memleak.system.text import printable


def reserve_standard_descriptors() -> None:
    """The number of a closed stream would go to the next file that is opened, which would get its output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


@contextlib.contextmanager
def printing(*, err: bool = False) -> Iterator[None]:
    """Send a stream that fails to /dev/null. Python would fail on it again at exit, with a code of 120."""
    try:
        yield
    except OSError as error:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2 if err else 1)
        if not err and not isinstance(error, BrokenPipeError):  # a reader such as `head` wants no more
            tell(f"Cannot write to standard output: {error.strerror}.")


def echo(message: str | bytes, *, err: bool = False, nl: bool = True) -> None:
    with printing(err=err):
        click.echo(message, err=err, nl=nl)


def tell(message: str) -> None:
    """Print one line about memleak's own work, to standard error."""
    echo(f"memleak: {printable(message)}", err=True)


def wait_for_readers() -> None:
    """A job may have left a shared stream non-blocking, and a long report would then be cut off."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError):
            os.set_blocking(stream.fileno(), True)
