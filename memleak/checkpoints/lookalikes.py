"""What in a folder looks like a checkpoint and is not read, so that a pass does not seem to cover it."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from memleak.checkpoints.formats import HEAD_BYTES, REFUSALS, identify, identify_head, opened
from memleak.checkpoints.recognition import (
    CHECKPOINT_NAME,
    SKIPPED_FOLDER,
    is_checkpoint,
    is_transient,
)
from memleak.checkpoints.streams import CHUNK_BYTES, Window
from memleak.system.errors import UsageError

_PACKING = re.compile(r"(\.(gz|gzip|bz2|xz|lzma|zst|zstd|lz4|tar|tgz|zip|7z))+$")
_OTHER_NAME = re.compile(
    r".*\.(gguf|ggml|onnx|h5|keras|tflite|nemo|pte|ckpt\.index)"
    r"|.*(model|weights|checkpoint|ckpt).*\.(bin|pkl|pickle|npz|msgpack)"
)
_ARCHIVE_NAME = re.compile(r"model|weights|checkpoint|ckpt")
_MEMBER = re.compile(rb"\.(pt|pth|ckpt|safetensors|distcp)(PK|\W|$)|_model[-\w]*\.bin")
_UNPACKERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}


def unread_below(folder: Path) -> Iterator[tuple[Path, str]]:
    """Yield each such path, and a clause that says why it is not read."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not SKIPPED_FOLDER.fullmatch(name))
        for path in (Path(parent, name) for name in (*sorted(names), *folders)):
            with contextlib.suppress(UsageError, OSError):  # one that is named like a checkpoint is an error
                if cause := _cause_of_link(path, folder) if path.is_dir() else _cause_of_file(path):
                    yield path, cause


def _cause_of_link(path: Path, folder: Path) -> str | None:
    if not path.is_symlink() or path.resolve().is_relative_to(folder.resolve()):
        return None
    has_one = any(CHECKPOINT_NAME.fullmatch(name) or name.endswith(".distcp") for name in os.listdir(path))
    return "links to folders are not followed; name it as a path of its own" if has_one else None


def _cause_of_file(path: Path) -> str | None:
    name = _PACKING.sub("", path.name.lower())
    is_named_so = bool(CHECKPOINT_NAME.fullmatch(name) or _OTHER_NAME.fullmatch(name))
    with opened(path) as window:
        kind = identify(window)
        is_packed = kind == "packed" or name != path.name.lower()
        is_alike = is_named_so or (is_packed and bool(_ARCHIVE_NAME.search(name) or _holds_one(window)))
    if not is_alike or is_transient(path) or is_checkpoint(path):
        return None
    if kind in ("zip", "other"):
        return REFUSALS["packed" if is_packed else "other"]
    return REFUSALS[kind]


def _holds_one(window: Window) -> bool:
    """Look at the start of an archive, or the directory of a zip. Unpacking it all could take hours."""
    if identify(window) == "zip":
        return bool(_MEMBER.search(window.read_at(max(window.length - HEAD_BYTES, 0), HEAD_BYTES)))
    with contextlib.suppress(OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError):
        unpack = _UNPACKERS.get(window.read_at(0, 2))
        with unpack(window.buffered()) if unpack else window.buffered() as stream:
            head = stream.read(CHUNK_BYTES)
        kind = identify_head(head[:HEAD_BYTES])
        if kind in ("legacy", "safetensors") or (kind == "zip" and b"/data.pkl" in head):
            return True
        with tarfile.open(fileobj=io.BytesIO(head), mode="r:") as archive:
            return any(_MEMBER.search(os.fsencode(member.name)) for member in archive)
    return False
