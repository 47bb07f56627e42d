"""Find the checkpoints at a path, and which files belong together."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from memleak.checkpoints import sharded
from memleak.checkpoints.contents import Contents
from memleak.checkpoints.formats import format_of, has_format, opened, read_file
from memleak.checkpoints.limits import Unreadable, excerpt, reading
from memleak.checkpoints.lookalikes import unread_below
from memleak.checkpoints.recognition import SKIPPED_FOLDER, is_checkpoint
from memleak.system.errors import UsageError

_METADATA = re.compile(r"(__\d+)?\.metadata")
_DEEPSPEED = re.compile(r".*(model|optim)_states\.pt")
_TRAINER_FILES = ("trainer_state.json", "training_args.bin")
_INDEX_NAME = re.compile(r".*\.(safetensors|bin)\.index(\.\w+)?\.json")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    read: Callable[[], Contents]  # raises `UsageError`


def checkpoints_at(path: Path) -> list[Checkpoint]:
    """Return what a path that the user named stands for. A file is always one checkpoint."""
    with reading(path):
        if path.is_dir():
            if found := checkpoints_below(path):
                return found
            unread = [f"{one.relative_to(path)} ({cause})" for one, cause in unread_below(path)]
            besides = f" but what was not read: {', '.join(unread)}" if unread else ""
            raise Unreadable(f"there is no checkpoint in this folder{besides}")
    kind = format_of(path)
    if _METADATA.fullmatch(path.name) or (path.suffix == ".distcp" and kind == "zip"):
        with reading(path.parent):
            return [_distributed(path.parent, sorted(path.parent.iterdir()))]
    is_index = kind == "index" or (kind == "other" and _INDEX_NAME.fullmatch(path.name))
    return [Checkpoint(path, partial(sharded.read_indexed if is_index else read_file, path))]


def checkpoints_below(folder: Path) -> list[Checkpoint]:
    """Return the checkpoints in natural order, so that step 9 comes before step 10."""
    found: list[Checkpoint] = []
    walk = os.walk(folder, onerror=lambda error: found.append(_unreadable(Path(error.filename), error)))
    for parent, folders, names in walk:
        folders[:] = [name for name in folders if not SKIPPED_FOLDER.fullmatch(name)]
        found += _in_folder(Path(parent), [Path(parent, name) for name in sorted(names, key=_natural)])
    return sorted(found, key=lambda checkpoint: _natural(str(checkpoint.path)))


def _natural(name: str) -> list[str]:
    return [part.zfill(24) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _unreadable(path: Path, error: Exception) -> Checkpoint:
    def fail() -> Contents:
        with reading(path):
            raise error

    return Checkpoint(path, fail)


def _in_folder(folder: Path, files: list[Path]) -> Iterator[Checkpoint]:
    if any(path.suffix == ".distcp" or _is_distributed_metadata(path) for path in files):
        yield _distributed(folder, files)
        files = [path for path in files if path.suffix != ".distcp" and path.name != "meta.pt"]
    indexes = [path for path in files if _INDEX_NAME.fullmatch(path.name) or has_format(path, "index")]
    shards = {folder / name for index in indexes for name in _shard_names(index)}
    singles = [path for path in files if path not in shards and is_checkpoint(path)]
    if parts := [path for path in singles if _DEEPSPEED.fullmatch(path.name)]:
        yield Checkpoint(folder, partial(sharded.read_deepspeed, folder, parts))
        singles = [path for path in singles if not _DEEPSPEED.fullmatch(path.name)]
    if (tag := _latest_tag(folder)) and not (folder / tag).exists():
        missing = Unreadable(f"the folder {excerpt(tag)} that it names is missing")
        yield _unreadable(folder / "latest", missing)
    members = [Checkpoint(path, partial(sharded.read_indexed, path)) for path in indexes]
    members += [Checkpoint(path, partial(read_file, path)) for path in singles]
    if members and any(path.name in _TRAINER_FILES for path in files):
        yield Checkpoint(folder, partial(_read_trainer_folder, members))
    else:
        yield from members


def _distributed(folder: Path, files: list[Path]) -> Checkpoint:
    metadata = [path for path in files if _METADATA.fullmatch(path.name)]
    lightning_state = [path for path in files if path.name == "meta.pt"]
    return Checkpoint(folder, partial(sharded.read_distributed, folder, metadata, lightning_state))


def _read_trainer_folder(members: list[Checkpoint]) -> Contents:
    contents = Contents("Hugging Face Trainer")
    for member in members:
        part = member.read()
        part.rekey(excerpt(member.path.name.partition(".")[0]))
        contents.add(part)
    return contents


def _head(path: Path, size: int) -> bytes:
    try:
        with opened(path) as window:
            return window.read(size)
    except UsageError:
        return b""


def _is_distributed_metadata(path: Path) -> bool:
    return bool(_METADATA.fullmatch(path.name)) and b"torch.distributed" in _head(path, 128)


def _latest_tag(folder: Path) -> str | None:
    """Return the save that DeepSpeed would resume from. Other tools write a file named latest too."""
    if not (folder / "zero_to_fp32.py").exists():
        return None
    return excerpt(_head(folder / "latest", 200).decode(errors="replace").strip())


def _shard_names(index: Path) -> set[str]:
    try:
        return set(sharded.read_weight_map(index).values())
    except UsageError:  # reading the checkpoint will report it
        return set()
