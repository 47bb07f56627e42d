"""How a running process is asked to do something now, by its supervisor or by another command.

The sender holds a private file open and signals a thread of memleak's, which finds that file through /proc.
So the process has no port and no descriptor for it, and the kernel lets only its own user through.
"""

import contextlib
import ctypes
import enum
import os
import pickle
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path

from memleak.capture.folder import Folder
from memleak.capture.records import Plan, Stop

THREAD_NAME = b"memleak"
SIGNAL = signal.SIGURG  # which any other thread ignores
_PREFIX = "memleak-order-"


class Action(enum.Enum):
    FINISH = enum.auto()  # complete the capture
    RECORD_HOST = enum.auto()  # note the holders, since the host's memory is nearly used up
    HOLDERS = enum.auto()  # reply with them
    ATTACH = enum.auto()  # begin to measure, or reply with the folder of the measurement that is running


@dataclass(frozen=True)
class Order:
    action: Action
    stop: Stop = Stop.TIME
    reply: Path | None = None
    plan: Plan | None = None
    folder: Folder | None = None


def listener_of(pid: int) -> int | None:
    """Return the ID of the thread that takes a process's orders."""
    for name in Path(f"/proc/{pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # a thread has just ended
            # A main thread has that name if the process is memleak itself.
            if name.read_bytes().strip() == THREAD_NAME and name.parent.name != str(pid):
                return int(name.parent.name)
    return None


class Sent:
    """An order on its way. Keep it until it `is_taken`."""

    def __init__(self, order: Order, pid: int, folder: Path) -> None:
        descriptor, name = tempfile.mkstemp(prefix=f"{_PREFIX}{pid}-", dir=folder)
        self.path, self._pid, self._file = Path(name), pid, os.fdopen(descriptor, "wb", buffering=0)
        self._file.write(pickle.dumps(order))

    @property
    def is_taken(self) -> bool:
        return not self.path.exists()

    def ring(self) -> bool:
        """Wake the thread, and say whether there is one. Signals merge, so call it again while waiting."""
        thread = listener_of(self._pid)
        return thread is not None and not ctypes.CDLL(None).tgkill(self._pid, thread, SIGNAL)

    def close(self) -> None:
        self._file.close()
        self.path.unlink(missing_ok=True)


def orders_from(sender: int) -> list[Order]:
    """Take the orders that a process has for this one."""
    orders = []
    for link in Path(f"/proc/{sender}/fd").glob("*"):
        with contextlib.suppress(OSError):  # it was closed, or taken before
            if (path := link.readlink()).name.startswith(f"{_PREFIX}{os.getpid()}-"):
                orders.append(take_order(path))
    return orders


def take_order(path: Path) -> Order:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise PermissionError(f"{path} is another user's")
        path.unlink()
        return pickle.load(file)  # type: ignore[no-any-return]
