"""Opens a safetensors file that has its header and no data, as if its weights were zeros."""

import contextlib
import ctypes
import json
import mmap
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import wrapt

from memleak.emulator.notes import Omission, add_note, current_line

_LENGTH_BYTES = 8  # the header's length comes before it
_LARGEST_HEADER = 100_000_000  # as safetensors limits it
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13
_mapping = threading.Lock()


def adapt(safetensors: ModuleType) -> None:
    """Wrap `safe_open`, also in the modules that took it before torch was imported."""
    original = safetensors.safe_open
    wrapper = wrapt.FunctionWrapper(original, _open)
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get("safe_open") is original:
            vars(module)["safe_open"] = wrapper


def _open(original: Callable[..., Any], _: None, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    others = {name: value for name, value in keywords.items() if name != "filename"}
    found = _header_alone(arguments[0] if arguments else keywords.get("filename"))
    if found is None:
        return original(*arguments, **keywords)
    header, data_bytes = found
    add_note(Omission.UNKNOWN_READ, f"{current_line()} (whose weights have only their header)")
    _spare_zeros()
    with tempfile.NamedTemporaryFile(prefix="memleak-", suffix=".safetensors") as twin:
        twin.write(header)
        twin.truncate(len(header) + data_bytes)  # a hole, which takes no disk
        with _mapped_as_zeros(twin.name):
            return original(twin.name, *arguments[1:], **others)


def _spare_zeros() -> None:
    """From now on, copies of large zeros take no memory of the host."""
    import torch  # noqa: F401  (whose operators the driver replaces)

    ctypes.CDLL(None).memleak_emulator_spare_zeros()


@contextlib.contextmanager
def _mapped_as_zeros(path: str) -> Iterator[None]:
    """Reading a file's holes fills the page cache, and Linux refuses torch's mapping if it exceeds memory."""
    import torch

    storage: Any = torch.UntypedStorage
    original = storage.from_file

    def from_file(filename: str, shared: bool = False, nbytes: int = 0) -> Any:
        if os.fspath(filename) != path:
            return original(filename, shared, nbytes)
        zeros = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | _NO_RESERVE)
        return torch.frombuffer(zeros, dtype=torch.uint8).untyped_storage()

    with _mapping:
        storage.from_file = staticmethod(from_file)
        try:
            yield
        finally:
            del storage.from_file  # which uncovers that of its base class


def _header_alone(path: Any) -> tuple[bytes, int] | None:
    """Return a file that ends where its data should start, and that data's size."""
    try:
        with open(os.fspath(path), "rb") as file:
            start = file.read(_LENGTH_BYTES)
            length = int.from_bytes(start, "little")
            if length > _LARGEST_HEADER or os.fstat(file.fileno()).st_size != _LENGTH_BYTES + length:
                return None
            text = file.read()
        entries = (entry for name, entry in json.loads(text).items() if name != "__metadata__")
        data_bytes = max(int(entry["data_offsets"][1]) for entry in entries)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None  # safetensors says what is wrong
    return (start + text, data_bytes) if data_bytes > 0 else None
