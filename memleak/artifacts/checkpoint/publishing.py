"""`memleak compact` for a file or a folder: the output appears whole and verified, or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from memleak.artifacts.checkpoint.discovery import checkpoints_at
from memleak.artifacts.checkpoint.formats import opened
from memleak.artifacts.checkpoint.inspection import inspect_each
from memleak.artifacts.checkpoint.limits import Unreadable
from memleak.artifacts.checkpoint.rewriting import rewrite
from memleak.artifacts.checkpoint.streams import Window
from memleak.artifacts.checkpoint.verification import verify
from memleak.model.errors import UsageError
from memleak.model.files import replacing, require_writable
from memleak.model.results import Result
from memleak.model.units import format_bytes
from memleak.settings import Settings

_STUBBORN_HINT = (
    "These views overlap in a shape that strides cannot describe, or lie inside a distributed checkpoint. "
    "Clone them before saving, if they need not share memory."
)


def compact_path(source: Path, target: Path, settings: Settings) -> list[Result]:
    """Write `source` again as `target`, and return the results of inspecting what was written."""
    contents = [checkpoint.read() for checkpoint in checkpoints_at(source)]
    size = sum(each.file_bytes for each in contents)
    if not source.is_dir() and contents[0].format.startswith(("sharded", "torch.distributed")):
        raise UsageError(f"{source} is only a part of a checkpoint. Give its folder, and a new one as OUT.")
    files = {part.path for each in contents for part in each.storages if part.path.suffix != ".distcp"}
    del contents
    with _writing(target):
        if source.is_dir():
            _compact_folder(source, target, files)
        else:
            _require_new_file(source, target)
            _compact_file(source, target)
    results = inspect_each(checkpoints_at(target), settings)
    written = sum(result.metrics.get("file_bytes", 0) for result in results)
    summary = f"Compacted {source} from {format_bytes(size)} to {format_bytes(written)}, and verified it."
    for index, result in enumerate(results):
        findings = [replace(finding, hint=_STUBBORN_HINT) for finding in result.findings]
        notes = result.notes if index else [summary, *result.notes]
        results[index] = replace(result, notes=notes, findings=findings)
    return results


@contextlib.contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror or error}.") from None


def _require_new_file(source: Path, target: Path) -> None:
    if target.exists() and target.samefile(source):
        raise UsageError(f"{target} is the same file as {source}. The input is never changed: name another.")
    require_writable(target)
    if target.exists() and not target.is_file():
        raise UsageError(f"Cannot write {target}: only a regular file can be verified.")


def _compact_file(source: Path, target: Path, shown: Path | None = None) -> None:
    with opened(source) as window, _writing(shown or target), _unnamed_until_done(target) as output:
        try:
            rewrite(window, output)
            output.flush()
            verify(window, Window(output))
        except Unreadable as error:
            raise UsageError(f"Cannot compact {source}: {error}.") from None


@contextlib.contextmanager
def _unnamed_until_done(target: Path) -> Iterator[IO[bytes]]:
    """Where the system allows, write to a file with no name, so that even a kill leaves nothing behind."""
    with replacing(target) as temporary:
        descriptor = None
        if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
            with contextlib.suppress(OSError):  # network file systems have no such files
                descriptor = os.open(temporary.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
        with open(temporary if descriptor is None else descriptor, "w+b") as output:
            yield output
            if descriptor is not None:
                os.fsync(descriptor)
                # The path is absolute, so `src_dir_fd` only selects the system call that follows links.
                os.link(f"/proc/self/fd/{descriptor}", temporary, src_dir_fd=descriptor)


def _compact_folder(source: Path, target: Path, checkpoint_files: set[Path]) -> None:
    """Rewrite the checkpoint files, and copy the rest as they are."""
    final = target.resolve()
    if final.is_relative_to(source.resolve()):
        raise UsageError(f"{target} is within {source}. The input is never changed: name a new folder.")
    if final.exists() and (not final.is_dir() or any(final.iterdir())):
        raise UsageError(f"Cannot write {target}: it exists. A folder is compacted into a new or empty one.")

    def copy(old: str, new: str) -> None:
        if Path(old) in checkpoint_files:
            _compact_file(Path(old), Path(new), target)
        else:
            with _writing(target):
                shutil.copy(old, new)

    final.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".tmp", f".{final.name[:64]}.", dir=final.parent) as staging:
        shutil.copytree(source, Path(staging, "copy"), copy_function=copy)
        Path(staging, "copy").rename(final)
