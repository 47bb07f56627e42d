"""Builds wrappers.cpp, and has processes use it."""

import ctypes
import os
import re
from pathlib import Path

from memleak.settings import UNDO_LOG
from memleak.system.errors import UsageError
from memleak.system.native.cache import cache_folder, ensure_built, key_of
from memleak.system.native.compiler import BuildError, compile_library

_NAME = "libmemleak-undo.so"
_HERE = Path(__file__).parent
# It is loaded into every child, so it does without the C++ runtime.
_FLAGS = (
    *("-O2", "-U_FORTIFY_SOURCE", "-fvisibility=hidden", "-fno-exceptions", "-fno-threadsafe-statics"),
    *("-Wl,--as-needed,--hash-style=gnu", "-ldl", "-pthread"),
)
_WAY_OUT = "To let the program change them, pass --write-files."


def _built() -> Path:
    sources = sorted([*_HERE.glob("*.cpp"), *_HERE.glob("*.h"), Path(__file__)])
    try:
        library = cache_folder().absolute() / f"undo-{key_of(sources)}" / _NAME
        ensure_built(library, lambda output: compile_library(output, _HERE / "wrappers.cpp", *_FLAGS))
        ctypes.CDLL(str(library))  # the loader would only warn of a preload that it cannot map
    except BuildError as error:
        raise UsageError(f"Cannot protect the program's files: {error}. Install g++. {_WAY_OUT}") from None
    except OSError as error:
        cure = "Set MEMLEAK_CACHE_DIR to a folder that can be written, and is not mounted noexec."
        raise UsageError(f"Cannot protect the program's files: {error.strerror or error}. {cure}") from None
    if ":" in str(library):
        raise UsageError(f"The loader cannot read a path with a colon: {library}. Set MEMLEAK_CACHE_DIR.")
    return library


def log_children(log: Path) -> None:
    """Have the programs that this process starts from now on write to a log."""
    library = _built()
    others = [one for one in re.split("[: ]", os.environ.get("LD_PRELOAD", "")) if Path(one).name != _NAME]
    if " " in str(library):  # the list is split at spaces
        folders = [str(library.parent), os.environ.get("LD_LIBRARY_PATH")]
        os.environ["LD_LIBRARY_PATH"], library = ":".join(filter(None, folders)), Path(_NAME)
    os.environ["LD_PRELOAD"] = ":".join(filter(None, [*others, str(library)]))
    os.environ[UNDO_LOG] = str(log)


def log_this_process(log: Path | None) -> None:
    """Have this process's own changes go to a log, or to none."""
    library = ctypes.CDLL(None)
    if not hasattr(library, "memleak_undo_start"):
        if log is None:
            return
        library = ctypes.CDLL(str(_built()), os.RTLD_GLOBAL)
        if not library.memleak_undo_attach():
            cure = "Put `memleak emulate --gpu CARD` in front of the command."
            raise UsageError(f"Cannot protect the files of a process that is running already. {cure}")
    library.memleak_undo_start(log and os.fsencode(log))


def leave_outer_log() -> None:
    """Under `memleak emulate`, keep this process's reports and its children out of that command's log."""
    if os.environ.pop(UNDO_LOG, None):
        log_this_process(None)
