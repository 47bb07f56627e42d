"""The folder that holds the captures of one rank of one job."""

import contextlib
import faulthandler
import fcntl
import json
import os
import re
import shutil
import signal
import time
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from memleak.capture.file import LOCK, SCHEMA, Capture, Recording, is_supervised, read_capture
from memleak.capture.records import Cause, Ending, Plan, Status
from memleak.model.history import History
from memleak.system.files import replacing, write_text
from memleak.system.stacks import Frame, is_harness_file
from memleak.system.tasks import STACK_SIGNAL

MAIN = "main.capture"
_PROGRAM = "program-"
_CRASHES = {
    "Segmentation": signal.SIGSEGV,
    "Bus": signal.SIGBUS,
    "Abort": signal.SIGABRT,
    "Illegal": signal.SIGILL,
    "Floating": signal.SIGFPE,
}


@dataclass(frozen=True)
class Folder:
    """Has the main process's capture, one for each child, the last stack, the history and the ending.

    That of a rank also has a folder like it for each program that the rank has started.
    """

    path: Path
    supervisor: int = 0

    def new_capture(self, plan: Plan, status: Status, name: str = MAIN) -> Capture:
        return Capture(plan, status, self.path / name, self.supervisor)

    def new_program(self) -> "Folder":
        """Make the folder of this process, which shares the lock of this one."""
        (path := self.path / f"{_PROGRAM}{time.monotonic_ns()}-{os.getpid()}").mkdir()
        (path / LOCK).symlink_to(Path("..", LOCK))
        return Folder(path, self.supervisor)

    def programs(self, without: Set[Path] = frozenset()) -> list["Folder"]:
        """Return those that have a capture, in the order of their starts."""
        paths = [
            one for one in self.path.glob(f"{_PROGRAM}*") if one not in without and (one / MAIN).exists()
        ]
        paths.sort(key=lambda one: int(one.name.split("-")[1]))
        return [Folder(path, self.supervisor) for path in paths]

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def dump_stacks_here(self) -> None:
        """Have this process write its stack when it crashes, or gets STACK_SIGNAL."""
        descriptor = os.open(self.path / "stack.txt", os.O_WRONLY | os.O_CREAT, 0o666)
        if not faulthandler.is_enabled():
            faulthandler.enable(descriptor, all_threads=False)
        faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True)

    def last_stack(self) -> list[Frame]:
        """Return the program's own frames of the main thread, which is dumped last."""
        return read_stack(self.path / "stack.txt")

    def crash_signal(self) -> int | None:
        """Return the signal with which the process has crashed, as its last stack tells."""
        dump = path.read_text(errors="replace") if (path := self.path / "stack.txt").exists() else ""
        return next((number for words, number in _CRASHES.items() if f"error: {words}" in dump), None)

    def lock(self) -> IO[bytes]:
        """Return a file that shows, for as long as it is open, that a supervisor is at work."""
        file = (self.path / LOCK).open("wb")
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def write_ending(self, ending: Ending) -> None:
        from memleak.model.documents import to_plain  # as in `read_capture`

        write_text(self.path / "ending.json", json.dumps({"schema": SCHEMA, **to_plain(ending)}))

    def read_ending(self) -> Ending:
        from memleak.model.documents import read_document

        if is_supervised(self.path):
            return Ending(Cause.NOTHING)
        if not (path := self.path / "ending.json").exists():
            return Ending(Cause.LOST)
        return read_document(path, Ending, what="ending", schema=SCHEMA, strict=False)

    def write_history(self, history: History) -> None:
        from memleak.model.documents import to_plain

        with replacing(self.path / "history.json", is_durable=False) as temporary:
            temporary.write_text(json.dumps({"schema": SCHEMA, **to_plain(history)}))

    def read_history(self) -> History | None:
        from memleak.model.documents import read_document

        if not (path := self.path / "history.json").exists():
            return None
        return read_document(path, History, what="history", schema=SCHEMA, strict=False)

    def read_captures(self) -> tuple[Recording, list[Recording]]:
        """Return the main process's recording, and those of its children."""
        children = (path for path in sorted(self.path.glob("*.capture")) if path.name != MAIN)
        return read_capture(self.path / MAIN), [read_capture(path) for path in children if path.exists()]


def read_stack(file: Path) -> list[Frame]:
    dump = file.read_text(errors="replace") if file.exists() else ""
    frames = re.findall(r'  File "([^<].*)", line (\d+) in (.+)', re.split("[Tt]hread 0x", dump)[-1])
    return [(file, int(line), name) for file, line, name in frames if not is_harness_file(file)]
