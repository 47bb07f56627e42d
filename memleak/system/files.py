"""Reading files, and writing them whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from memleak.system.errors import UsageError

_LOCK_SECONDS = 120


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read or decode the file into a message."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"Cannot read {path}: byte {error.start} is not UTF-8. Save it as UTF-8.") from None


def read_text(path: Path) -> str:
    with reading(path):
        return path.read_text(encoding="utf-8-sig")


def is_stream(path: Path) -> bool:
    """Pipes and devices such as /dev/stdout must be written through, never replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


def _sibling(path: Path) -> Path:
    return path.with_name(f".{path.name[:64]}.{uuid.uuid4().hex[:8]}.tmp")


def require_writable(path: Path) -> None:
    """Refuse an output path before any work is spent on it. Missing folders are created."""
    if path.is_dir():
        raise UsageError(f"Cannot write {path}: it is a folder.")
    if is_stream(path):
        return
    try:
        trial = _sibling(path.resolve())
        trial.parent.mkdir(parents=True, exist_ok=True)
        trial.touch()
        trial.unlink()
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"Cannot write {path}: {cause}.") from None


@contextlib.contextmanager
def replacing(path: Path, *, is_durable: bool = True) -> Iterator[Path]:
    """Give a temporary path that replaces `path` only if the block ends well."""
    target = path.resolve()
    temporary = _sibling(target)
    try:
        yield temporary
        if is_durable:
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def updating(path: Path) -> Iterator[None]:
    """Let one process at a time read the file and write it again."""
    from filelock import FileLock, Timeout

    # Beside the file, since jobs that share a checkout need not share a home or a temporary folder.
    target = path.resolve()
    lock = target.with_name(f".{target.name[:64]}.lock")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock, timeout=_LOCK_SECONDS))
        except Timeout:
            raise UsageError(f"Cannot write {path}: another run has held {lock} for too long.") from None
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
        # It goes while it is held. One that waits then finds its file gone, and makes another.
        stack.callback(lock.unlink, missing_ok=True)
        yield


def write_text(path: Path, text: str, *, appends: bool = False) -> None:
    """Write UTF-8 atomically."""
    data = text.encode("utf-8", "backslashreplace")
    try:
        if is_stream(path):
            path.write_bytes(data)
        elif appends:  # in place, since its other writers may have it open
            with path.open("ab") as file:
                file.write(b"\n" * bool(file.tell()) + data)
        else:
            with replacing(path) as temporary:
                temporary.write_bytes(data)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
