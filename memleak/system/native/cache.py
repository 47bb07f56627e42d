"""Keeps each native library once it is built."""

import contextlib
import ctypes
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from memleak.system.files import replacing
from memleak.system.native.compiler import BUILD_SECONDS, BuildError, compile_library
from memleak.system.native.installation import installed_torch

_HEADERS = sorted(Path(__file__).parent.glob("*.h"))


def cache_folder() -> Path:
    if chosen := os.environ.get("MEMLEAK_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "memleak"


def key_of(sources: Iterable[Path]) -> str:
    """Return a name that changes with these files and with torch."""
    content = installed_torch().identity.encode() + b"".join(path.read_bytes() for path in sources)
    return hashlib.sha256(content).hexdigest()[:16]


def ensure_built(library: Path, build: Callable[[Path], None]) -> None:
    """Build a library unless a whole one is there. `build` is given the path to write."""
    if _is_intact(library):
        return
    from filelock import FileLock

    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock"), timeout=BUILD_SECONDS):
        if _is_intact(library):
            return
        with replacing(library) as output:
            output.touch()  # a read-only cache fails here, before the compiler's time is spent
            build(output)
            data = output.read_bytes()
            output.write_bytes(data + hashlib.sha256(data).digest())


def _is_intact(library: Path) -> bool:
    """Loading a damaged library can crash, so each one ends with its own checksum."""
    try:
        data = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-32]).digest() == data[-32:]


def load_library(source: Path, flags: Callable[[], list[str]]) -> ctypes.PyDLL:
    """Return the library of one source file, from the cache or, failing that, from a throwaway build."""

    def load_from(folder: Path) -> ctypes.PyDLL:
        library = folder / f"{source.stem}-{key_of([source, *_HEADERS])}.so"
        ensure_built(library, lambda output: compile_library(output, "-O2", source, *flags()))
        return ctypes.PyDLL(str(library))

    with contextlib.suppress(OSError):
        return load_from(cache_folder())
    try:
        with tempfile.TemporaryDirectory(prefix="memleak-build-") as folder:
            return load_from(Path(folder))
    except OSError as error:
        raise BuildError(str(error)) from None


def declare(library: ctypes.PyDLL, names: list[str], *arguments: type) -> None:
    """Give the types of the arguments of some `memleak_*` functions, which return a 64-bit integer."""
    for name in names:
        function = getattr(library, f"memleak_{name}")
        function.argtypes, function.restype = arguments, ctypes.c_int64
