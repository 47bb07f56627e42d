"""`memleak compact` for a file or a folder: the output appears whole and verified, or not at all."""

import contextlib
import os
import resource
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from memleak.checkpoints.discovery import checkpoints_at
from memleak.checkpoints.formats import opened
from memleak.checkpoints.inspection import inspect_each, unread_results
from memleak.checkpoints.limits import Unreadable
from memleak.checkpoints.rewriting import rewrite
from memleak.checkpoints.staging import give_name, open_unnamed, staged
from memleak.checkpoints.streams import CHUNK_BYTES, Window
from memleak.checkpoints.verification import verify
from memleak.model.results import Result
from memleak.model.units import format_bytes
from memleak.settings import Settings
from memleak.system.errors import UsageError
from memleak.system.files import replacing
from memleak.system.outputs import mark_compacted, require_output

_STUBBORN_HINT = (
    "These views overlap in a shape that strides cannot describe, or lie inside a distributed checkpoint. "
    "Clone them before saving, if they need not share memory."
)


def compact_path(source: Path, target: Path, settings: Settings) -> list[Result]:
    """Write `source` again as `target`, and return the results of inspecting what was written."""
    if source.is_file():
        _require_new_file(source, target)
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
            _compact_file(source, target)
            mark_compacted(target)
    results = inspect_each(checkpoints_at(target), settings)
    written = sum(result.metrics.get("file_bytes", 0) for result in results)
    summary = f"Compacted {source} from {format_bytes(size)} to {format_bytes(written)}, and verified it."
    for index, result in enumerate(results):
        findings = [replace(finding, hint=_STUBBORN_HINT) for finding in result.findings]
        notes = result.notes if index else [summary, *result.notes]
        results[index] = replace(result, notes=notes, findings=findings)
    return results + unread_results(target)


@contextlib.contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror or error}.") from None


def _require_new_file(source: Path, target: Path) -> None:
    if target.exists() and target.samefile(source):
        raise UsageError(f"{target} is the same file as {source}. The input is never changed: name another.")
    require_output(target, "compact")
    if target.exists() and not target.is_file():
        raise UsageError(f"Cannot write {target}: only a regular file can be verified.")


def _compact_file(source: Path, target: Path) -> None:
    with replacing(target) as temporary:
        if unnamed := open_unnamed(temporary.parent):
            with unnamed:
                _write(source, unnamed, target, is_checkpoint=True)
                give_name(unnamed, temporary)
        else:
            with staged(target.resolve()) as path:
                with path.open("w+b") as output:
                    _write(source, output, target, is_checkpoint=True)
                path.rename(temporary)


def _write(source: Path, output: IO[bytes], shown: Path, *, is_checkpoint: bool) -> None:
    with opened(source) as window, _writing(shown):
        try:
            if is_checkpoint:
                rewrite(window, output)
                output.flush()
                verify(window, Window(output))
            else:
                shutil.copyfileobj(window, output, CHUNK_BYTES)
                output.flush()
        except Unreadable as error:
            raise UsageError(f"Cannot compact {source}: {error}.") from None
        os.fsync(output.fileno())


def _compact_folder(source: Path, target: Path, checkpoint_files: set[Path]) -> None:
    """Rewrite the checkpoint files, and copy the rest as they are."""
    final = target.resolve()
    if final.is_relative_to(source.resolve()):
        raise UsageError(f"{target} is within {source}. The input is never changed: name a new folder.")
    if final.exists() and (not final.is_dir() or any(final.iterdir())):
        raise UsageError(f"Cannot write {target}: it exists. A folder is compacted into a new or empty one.")

    final.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        # A folder cannot be without a name. So its files are written first, and it is made at the very end.
        ready: dict[Path, IO[bytes]] = {}
        for path in _largest_files(source):
            if not (unnamed := open_unnamed(final.parent)):
                break
            ready[path] = stack.enter_context(unnamed)
            _write(path, unnamed, target, is_checkpoint=path in checkpoint_files)

        def copy(old: str, new: str) -> None:
            with _writing(target):
                if Path(old) in ready:
                    give_name(ready[Path(old)], Path(new))
                else:
                    with open(new, "w+b") as output:
                        _write(Path(old), output, target, is_checkpoint=Path(old) in checkpoint_files)
                if Path(old) not in checkpoint_files:
                    shutil.copymode(old, new)

        with staged(final) as folder:
            shutil.copytree(source, folder, copy_function=copy)
            folder.rename(final)


def _largest_files(folder: Path) -> list[Path]:
    """Return as many as can be kept open at once."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    files = sorted(filter(Path.is_file, paths), key=lambda path: -path.stat().st_size)
    return files[: resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2]
