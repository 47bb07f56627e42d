"""The process that a PID on the command line stands for."""

import os

import psutil

from memleak.supervisor.unarmed import has_torch
from memleak.system.errors import UsageError


def find_target(pid: int) -> psutil.Process:
    """Return that process or, if it has no torch, as a shell has not, the one below it that has."""
    try:
        process = psutil.Process(pid)
        _require_reachable(process)
        if has_torch(pid):
            return process
        below = [one for one in with_torch_below(process) if not has_torch(one.ppid())]
        if len(below) != 1:
            others = f" These child processes have: {describe(below)}." if below else ""
            raise UsageError(f"Process {pid} ({process.name()}) has not imported torch.{others}")
        _require_reachable(below[0])
        return below[0]
    except (psutil.NoSuchProcess, FileNotFoundError, OverflowError):
        raise UsageError(f"There is no process {pid}.") from None
    except (psutil.AccessDenied, PermissionError):
        raise UsageError(f"The system does not let this user inspect process {pid}.") from None


def _require_reachable(process: psutil.Process) -> None:
    pid = process.pid
    if process.uids().effective != os.geteuid():
        raise UsageError(f"Process {pid} belongs to {process.username()}. Run memleak as that user.")
    if process.status() == psutil.STATUS_ZOMBIE:
        raise UsageError(f"Process {pid} has ended.")
    if process.status() == psutil.STATUS_STOPPED:
        raise UsageError(f"Process {pid} is stopped. Resume it first: kill -CONT {pid}")
    if os.readlink(f"/proc/{pid}/ns/mnt") != os.readlink("/proc/self/ns/mnt"):
        raise UsageError(
            f"Process {pid} runs in another container. Run memleak inside it, as with `docker exec`."
        )


def with_torch_below(process: psutil.Process) -> list[psutil.Process]:
    return [one for one in process.children(recursive=True) if has_torch(one.pid)]


def name_of(process: psutil.Process) -> str:
    """Return its script or module, and its ID."""
    words = process.cmdline()[1:]
    named = (
        word
        for before, word in zip(["", *words], words, strict=False)
        if before == "-m" or word.endswith(".py")
    )
    return f"{next(named, process.name())} (process {process.pid})"


def describe(processes: list[psutil.Process]) -> str:
    return ", ".join(map(name_of, processes[:16])) + ", and more" * (len(processes) > 16)
