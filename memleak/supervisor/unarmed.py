"""Finds out why a command's process that has torch is not measured."""

import contextlib
import os
import shlex
from pathlib import Path

import psutil

from memleak.capture.job import JOB

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def has_torch(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return b"/libtorch_python" in Path(f"/proc/{pid}/maps").read_bytes()
    return False


def interpreter_of(process: psutil.Process) -> str:
    """Return its Python as it was called, since a virtual environment's is a link to another."""
    first = (process.cmdline() or [""])[0]
    return shlex.quote(first if os.sep in first and "python" in first else process.exe())


def why_unarmed(server: int) -> str | None:
    """Look at the descendants of the fork server. It holds only if none of them ever opens a capture."""
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(server).children(recursive=True):
            environment = process.environ()
            # The fork server's own copy of torch goes when the command starts.
            if not has_torch(process.pid) or process.cmdline() == psutil.Process(server).cmdline():
                continue
            if JOB not in environment:
                return f"A process imported torch, but the command had removed {JOB} from its environment."
            if environment.get(_AUTOLOAD, "1") != "1":
                return (
                    f"A process imported torch, but {_AUTOLOAD} keeps torch from calling memleak. Unset it."
                )
            python = interpreter_of(process)
            cure = f"Install it there: {python} -m pip install memleak"
            return f"A process imported torch, but its Python does not have memleak. {cure}"
    return None
