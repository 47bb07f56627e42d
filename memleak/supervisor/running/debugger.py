"""Has gdb make one short call in a process, on a thread that holds none of libc's locks."""

import contextlib
import os
import platform
import re
import shutil
import subprocess
import time
from pathlib import Path

from memleak.system.errors import UsageError
from memleak.system.native.cache import cache_folder, ensure_built, key_of
from memleak.system.native.compiler import BuildError, compile_library

_SOURCE = Path(__file__).with_name("visitor.cpp")
_TRIES = 20
_END = "<<end>>"
_SET_UP = [
    *(
        f"set {name} off"
        for name in ("confirm", "pagination", "auto-solib-add", "auto-load", "debuginfod enabled")
    ),
    "set width 0",
    "set language c",
    "set print thread-events off",
    "handle all nostop noprint pass",
    "handle SIGINT nostop noprint pass",
]
_INSTEAD = "Or start the job under `memleak watch`, which needs none of this."
# Code that calls malloc and the loader, and is never called from inside them.
_SAFE_CODE = re.compile(r"/(python[\d.]*t?|libpython[^/]*|libtorch_\w+\.so|libgomp[^/]*|libiomp5\.so)$")


class _Gdb:
    """It runs in a session of its own and finishes what it was sent, so that no Ctrl-C cuts a call short."""

    def __init__(self, program: str) -> None:
        self._process = subprocess.Popen(
            [program, "-q", "-nx", "-nw", "--readnever"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"LC_ALL": "C", "DEBUGINFOD_URLS": ""},
            errors="replace",
            start_new_session=True,
            restore_signals=False,  # nor a pipe that has closed
        )

    def ask(self, *commands: str) -> str:
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin is not None and stdout is not None
        with contextlib.suppress(BrokenPipeError):
            stdin.write("".join(f"{command}\n" for command in (*commands, rf"echo \n{_END}\n")))
            stdin.flush()
        lines = []
        while (line := stdout.readline()) and _END not in line:
            lines.append(line.replace("(gdb) ", ""))
        return "".join(lines)

    def close(self) -> None:
        self._process.communicate()  # at the end of its input, it detaches


def run_in(pid: int, script: Path) -> None:
    """Start a thread in the process, which runs a Python file."""
    if not (program := shutil.which("gdb")):
        raise UsageError(
            f"Attaching to process {pid} needs gdb, which is not on PATH. Install it. {_INSTEAD}"
        )
    library = _library(script.parent)
    with contextlib.closing(_Gdb(program)) as gdb:
        gdb.ask(*_SET_UP)
        for _ in range(_TRIES):
            waiting = _waiting_threads(pid)
            said = gdb.ask(f"attach {pid}")
            if "ptrace:" in said or "already traced" in said:
                raise UsageError(_refusal(pid, said))
            if (thread := _safe_thread(pid, waiting)) is not None:
                _call(gdb, pid, thread, library, script)
                return
            gdb.ask("detach")
            time.sleep(0.1)
    raise UsageError(f"No thread of process {pid} reached a point where it is safe to attach. Try again.")


def _library(scratch: Path) -> Path:
    for folder in (cache_folder(), scratch):
        library = folder.absolute() / f"{_SOURCE.stem}-{key_of([_SOURCE])}.so"
        try:
            ensure_built(
                library, lambda output: compile_library(output, "-O2", "-fno-exceptions", _SOURCE, "-pthread")
            )
        except OSError:  # a cache that cannot be written
            continue
        except BuildError as error:
            raise UsageError(f"Attaching needs a small library, but {error}. {_INSTEAD}") from None
        return library
    raise UsageError("Attaching needs a small library, which could not be written.")


def _refusal(pid: int, said: str) -> str:
    if "already traced" in said:
        return f"Another debugger is attached to process {pid}. Detach it first."
    if "No such process" in said:
        return f"Process {pid} has ended."
    cures = (
        "Allow it with `sudo sysctl kernel.yama.ptrace_scope=0`, or in a container with --cap-add SYS_PTRACE."
    )
    return f"The system does not allow ptrace on process {pid}. {cures} {_INSTEAD}"


def _system_calls(pid: int) -> dict[int, list[str]]:
    """Return each stopped thread's call, its arguments, its stack pointer and its program counter."""
    calls = {}
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(OSError):
            if len(words := (task / "syscall").read_text().split()) > 1:
                calls[int(task.name)] = words
    return calls


def _waiting_threads(pid: int) -> dict[int, list[str]]:
    """Return those that stay in one call for a while, which none does while it holds a lock of libc's."""
    before = _system_calls(pid)
    time.sleep(0.05)
    return {thread: call for thread, call in _system_calls(pid).items() if before.get(thread) == call}


def _safe_thread(pid: int, waiting: dict[int, list[str]]) -> int | None:
    calls = _system_calls(pid)
    if still := [thread for thread, call in calls.items() if call[0] != "-1" and waiting.get(thread) == call]:
        return max(still)  # the main thread comes last, since it has the signal handlers
    with contextlib.suppress(OSError):
        maps = re.findall(
            r"(?m)^(\w+)-(\w+) ..x.*?(/.*)$", os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
        )
        safe = [range(int(low, 16), int(high, 16)) for low, high, file in maps if _SAFE_CODE.search(file)]
        for thread, call in calls.items():
            if call[0] == "-1" and any(int(call[-1], 16) in code for code in safe):
                return thread
    return None


def _literal(path: Path) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(path)) + '"'


def _call(gdb: _Gdb, pid: int, thread: int, library: Path, script: Path) -> None:
    found = gdb.ask(r"sharedlibrary /lib\(c\|dl\)[.-]", f"thread find {thread}")
    number = re.search(rf"Thread (\d+) has target id '.*\b{thread}\b", found)
    if not number or "Switching to" not in gdb.ask(f"thread {number[1]}"):
        raise UsageError(f"gdb could not select a thread of process {pid}: {found.strip()}")
    if platform.machine() == "x86_64":
        # One that cannot write them would leave the thread with the registers of the call, and crash it.
        word = "$xmm15.v2_int64[1]"
        if "Couldn't" in gdb.ask(f"set $old = {word}", f"set {word} = ~$old", f"set {word} = $old"):
            raise UsageError(
                f"This gdb cannot restore this CPU's registers. Install gdb 14 or newer. {_INSTEAD}"
            )
    said = gdb.ask(
        "set $error = ((int*(*)(void))__errno_location)()",
        "set $errno = *$error",
        "set $library = 0",
        "set $visit = 0",
        f"set $library = ((void*(*)(const char*, int))dlopen)({_literal(library)}, {os.RTLD_NOW})",
        'set $visit = $library ? ((void*(*)(void*, const char*))dlsym)($library, "memleak_visit") : 0',
        f"print $visit ? ((int(*)(const char*))$visit)({_literal(script)}) : 0",
        "set *$error = $errno",
        "detach",
    )
    if not re.search(r"(?m)^\$\d+ = 1$", said):
        raise UsageError(f"gdb could not start a thread in process {pid}. It said: {said.strip()}")
