"""How large a file's description of itself may be. Tensor data has no limit, since it is never read."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from memleak.system.errors import UsageError
from memleak.system.text import printable

# A tensor takes about 130 bytes and 32 instructions of pickle, and the largest models have 200,000.
MAX_TENSORS = 1_000_000
MAX_PICKLE_BYTES = 256 * 2**20
LARGE_STRING_BYTES = 2**16  # longer ones are skipped, and are no part of that
MAX_INSTRUCTIONS = 50_000_000
# A longer pickle can only be within the limit if it is nearly all arrays, which shows much sooner.
MAX_INSTRUCTIONS_AMONG_ARRAYS = 5_000_000
MAX_INFLATION = 100  # of a compressed pickle over 1 MiB; real ones shrink about eightfold
MAX_STACK = 4_000_000
MAX_NESTING = 1000  # Python's own pickler gives up at about half of this
MAX_DIMENSIONS = 64
MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors library
MAX_JSON_VALUES = 16_000_000  # a tensor takes about 10
MAX_OVERLAP_STEPS = 5_000_000
excerpt = functools.partial(printable, width=200)  # of text from a file


class Unreadable(UsageError):
    """A file is damaged or beyond a limit. The message is a clause, to follow the file's name."""


def require_at_most(limit: int, amount: int, subject: str, unit: str) -> None:
    if amount > limit:
        raise Unreadable(f"{subject} is over the limit of {limit:,} {unit}")


def require_tensor_count(count: int) -> None:
    require_at_most(MAX_TENSORS, count, "it", "tensors")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn what goes wrong in the block into a one-line `UsageError` that names the file."""
    try:
        yield
    except (Unreadable, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise UsageError(printable(f"Cannot read {path}: {cause}.", 2000)) from None
    except MemoryError:
        raise UsageError(printable(f"Cannot read {path}: there is not enough memory.", 2000)) from None
