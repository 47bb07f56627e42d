"""Places for output that is not yet whole, which a kill does not leave behind."""

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_STAGED, _LOCK = "copy", "lock"


def open_unnamed(folder: Path) -> IO[bytes] | None:
    """Return a file that goes with the process unless it is given a name, where the system has such files."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # network file systems have none
            return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")
    return None


def give_name(file: IO[bytes], path: Path) -> None:
    # The path is absolute, so `src_dir_fd` only selects the system call that follows links.
    os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Give an unused path in a hidden folder beside `target`, and remove those that killed runs left."""
    from filelock import FileLock

    prefix = f".{target.name[:64]}."
    for earlier in target.parent.glob(f"{glob.escape(prefix)}{'?' * 8}.tmp/{_STAGED}"):
        with contextlib.suppress(OSError):  # its run is alive, or it is another user's
            with FileLock(earlier.with_name(_LOCK), timeout=0):
                pass
            shutil.rmtree(earlier.parent)
    with tempfile.TemporaryDirectory(".tmp", prefix, target.parent) as folder, FileLock(Path(folder, _LOCK)):
        yield Path(folder, _STAGED)
