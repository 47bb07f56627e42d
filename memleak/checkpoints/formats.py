"""Tell a file's format by its content, and read it."""

import contextlib
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from memleak.checkpoints import torch_legacy
from memleak.checkpoints.contents import Contents
from memleak.checkpoints.limits import Unreadable, reading
from memleak.checkpoints.safetensors_file import LENGTH_BYTES, read_safetensors
from memleak.checkpoints.streams import ZIP_MAGIC, Window
from memleak.checkpoints.torch_zip import read_zip
from memleak.system.errors import UsageError

Format = Literal["zip", "legacy", "safetensors", "index", "pickle", "empty", "lfs", "html", "packed", "other"]

HEAD_BYTES = 4096
REFUSALS: dict[Format, str] = {
    "index": "it is the index of a sharded checkpoint, and holds no tensors",
    "pickle": "it is a plain pickle, which torch.save did not write",
    "empty": "it is empty",
    "lfs": "it is a Git LFS pointer, not the file itself; run `git lfs pull`",
    "html": "it is an HTML or XML page, probably the error from a failed download",
    "packed": "it is a tar or compressed archive; unpack it first",
    "other": "it is not a torch or safetensors checkpoint",
}
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_JSON_STARTS = (b'{"', b"{}", b"{ ", b"{\n")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Window]:
    """Open a file. Errors in the block become a `UsageError` that names it."""
    with reading(path):
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise Unreadable("it is not a regular file")
        with path.open("rb", buffering=0) as file:
            yield Window(file)


def identify(window: Window) -> Format:
    return identify_head(window.read_at(0, HEAD_BYTES))


def identify_head(head: bytes) -> Format:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "empty"
    # First, because its length can begin like any of the others. No header is as long as 2**40 bytes.
    if head[5:LENGTH_BYTES] == bytes(3) and head[LENGTH_BYTES:].lstrip().startswith(_JSON_STARTS):
        return "safetensors"
    if ZIP_MAGIC.startswith(head[:4]):
        return "zip"
    if any(magic.startswith(head[: len(magic)]) for magic in torch_legacy.MAGICS):
        return "legacy"
    if head[0] == 0x80 and head[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        return "pickle"
    if text.startswith(b"{") and b'"weight_map"' in text:
        return "index"
    if text.startswith(b"version https://git-lfs"):
        return "lfs"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--", b"<h1")):
        return "html"
    return "packed" if head.startswith(_COMPRESSED) or head[257:262] == b"ustar" else "other"


def format_of(path: Path) -> Format:
    with opened(path) as window:
        return identify(window)


def has_format(path: Path, *formats: Format) -> bool:
    """Say whether the file can be read, and is in one of the formats."""
    try:
        return format_of(path) in formats
    except UsageError:
        return False


def read_window(window: Window) -> Contents:
    found = identify(window)
    if found == "zip":
        return read_zip(window).contents
    if found == "legacy":
        return torch_legacy.read_legacy(window).contents
    if found == "safetensors":
        return read_safetensors(window)
    raise Unreadable(REFUSALS[found])


def read_file(path: Path) -> Contents:
    with opened(path) as window:
        contents = read_window(window)
    for storage in contents.storages:
        storage.path = path
    return contents
