"""Builds the counting allocator against the installed torch, once, and caches it."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from memleak.files import replacing

SOURCE = Path(__file__).with_name("counting_allocator.cpp")
_BUILD_SECONDS = 600


class BuildError(Exception):
    """The counting allocator cannot be had here. The message says why."""


def cache_folder() -> Path:
    if chosen := os.environ.get("MEMLEAK_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "memleak"


def load_library() -> ctypes.PyDLL:
    """Return the allocator, from the cache where that works and from a throwaway build otherwise."""
    if os.name != "posix":
        raise BuildError("it needs a POSIX system")
    with contextlib.suppress(OSError):
        return _load_from(cache_folder())
    try:
        with tempfile.TemporaryDirectory(prefix="memleak-build-") as folder:
            return _load_from(Path(folder))
    except OSError as error:
        raise BuildError(str(error)) from None


def _load_from(folder: Path) -> ctypes.PyDLL:
    identity = f"{torch.__version__} {torch.version.git_version} {platform.machine()} {platform.libc_ver()}"
    key = hashlib.sha256(identity.encode() + SOURCE.read_bytes()).hexdigest()[:16]
    library = folder / f"counting_allocator-{key}.so"
    if not _is_intact(library):
        from filelock import FileLock

        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock"), timeout=_BUILD_SECONDS):
            if not _is_intact(library):
                _build(library)
    return ctypes.PyDLL(str(library))


def _is_intact(library: Path) -> bool:
    """Loading a damaged library can crash, so each one ends with its own checksum."""
    try:
        data = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-32]).digest() == data[-32:]


def _build(library: Path) -> None:
    with replacing(library) as output:
        output.touch()  # a read-only cache fails here, before the compiler's time is spent
        for standard in ("c++20", "c++17"):  # older compilers can still build against older torch
            try:
                command = [*_compiler(), f"-std={standard}", *_flags(), "-o", str(output)]
                done = subprocess.run(command, capture_output=True, text=True, timeout=_BUILD_SECONDS)
            except (OSError, subprocess.TimeoutExpired) as error:
                raise BuildError(f"the compiler did not run: {error}") from None
            if done.returncode == 0:
                break
        else:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            raise BuildError(f"the compiler failed: {errors[0] if errors else done.returncode}")
        data = output.read_bytes()
        output.write_bytes(data + hashlib.sha256(data).digest())


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError("no C++ compiler was found")


def _flags() -> list[str]:
    roots = [Path(torch.__file__).parent, Path(sys.prefix)]  # conda keeps torch's headers in the prefix
    return [
        *("-O2", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"),
        *(f"-I{root / 'include'}" for root in roots),
        str(SOURCE),
        *(f"-L{root / 'lib'}" for root in roots),
        "-lc10",
        *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []),
    ]
