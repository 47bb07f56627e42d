"""A capture: the memory-mapped file in which one process records. docs/architecture.md gives its layout."""

import contextlib
import ctypes
import errno
import fcntl
import functools
import json
import mmap
import os
import resource
import signal
import struct
import sys
import threading
import time
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from memleak.capture.column import Column, read_column
from memleak.capture.kinds import SeriesKind, kind_of
from memleak.capture.migration import from_schema_1
from memleak.capture.records import Plan, Status
from memleak.model.breakdown import HOST_PEAK
from memleak.model.history import MARKS, MarkKind
from memleak.model.results import PEAK_METRICS, Series
from memleak.system.errors import UsageError
from memleak.system.files import replacing

SCHEMA = 2
DOORBELL = signal.SIGURG  # wakes the supervisor, and is ignored by any process that has taken its ID
UNSET = -(2**63)
LOCK = "lock"
_SIGNATURE = int.from_bytes(b"memleak\0", "little")
_MOST_BYTES = 32 << 20  # enough for 64 GPUs; the file has only what is used
_ANSWER_START, _ANSWER_END = 16, 4096  # in words
BROKEN_OFF = 2  # as `is_paused`: a fault has ended the measuring, and the process runs on
_MAP_FIXED = 0x10
_PATIENCE_SECONDS = 30  # of a script, whose work matters more than its measurement
_ATTACHED_PATIENCE_SECONDS = 5


class Unanswered(ConnectionError):
    """The supervisor is gone, has given up, or hangs."""

    def __init__(self, *, is_supervised: bool) -> None:
        super().__init__(f"memleak's supervisor {'did not answer' if is_supervised else 'had stopped'}")
        self.is_supervised = is_supervised


class Header(NamedTuple):
    """The first words of a capture."""

    signature: int
    schema: int
    pid: int
    supervisor: int
    step: int  # the last that was measured, or UNSET
    beat: int  # when the process last made progress, in monotonic nanoseconds
    is_paused: int  # memleak's own work is running
    is_finished: int
    question: int  # differs from `answer` while the process waits for its supervisor
    answer: int
    document: int  # the offset of the current `Document`
    evaluations: int  # how many of each of MARKS there have been
    saves: int
    epochs: int

    @property
    def marks(self) -> dict[MarkKind, int]:
        return dict(zip(MARKS, self[_MARKS:], strict=True))


_PID, _SUPERVISOR, _STEP, _BEAT, _IS_PAUSED, _IS_FINISHED, _QUESTION, _ANSWER, _DOCUMENT, _MARKS = range(
    2, 12
)


@dataclass
class Document:
    """The part of a capture that is JSON. It gives the offsets of the rest."""

    plan: Plan
    status: Status
    columns: list[tuple[str, str, int]] = field(default_factory=list)  # name, device and offset
    gauges: dict[str, int] = field(default_factory=dict)  # by device: a word for each of PEAK_METRICS


class Recording:
    """The contents of a capture at one moment: all that the analysis is given."""

    def __init__(self, document: Document, cells: memoryview) -> None:
        self._document, self._cells = document, cells
        self.plan, self.status = document.plan, document.status
        self.header = Header(*cells[: len(Header._fields)])
        self.steps = max(0, self.header.step)
        self.has_run_out = bool(self.status.failure and self.status.failure.is_out_of_memory)

    def starts_of(self, kind: SeriesKind) -> dict[str, int]:
        """Return the offsets of a kind's columns by device, for `read_latest`."""
        return {device: start for name, device, start in self._document.columns if name == kind.name}

    @functools.cached_property
    def series(self) -> list[Series]:
        """Every series that has samples, with the judged device's tensor bytes in front."""
        found = [
            Series(name, device, kind_of(name).unit, *read_column(self._cells[start:]))
            for name, device, start in self._document.columns
            if self._cells[start]
        ]
        return sorted(found, key=lambda one: (one.name, one.device) != ("tensor", self.status.facts.device))

    def series_of(self, kind: SeriesKind) -> list[Series]:
        return [one for one in self.series if one.name == kind.name]

    @property
    def metrics(self) -> dict[str, float]:
        device = self.status.facts.device or ""
        metrics = self._gauges(device)
        if device != "cpu" and "peak_bytes" in metrics and "peak_bytes" in (host := self._gauges("cpu")):
            metrics[HOST_PEAK] = host["peak_bytes"]
        return metrics | self.status.facts.metrics

    def _gauges(self, device: str) -> dict[str, float]:
        start = self._document.gauges.get(device)
        gauges = zip(PEAK_METRICS, self._cells[start:] if start else (), strict=False)
        return {name: value for name, value in gauges if value != UNSET}


class Capture:
    """The measured process's side. Without a path it lies in private memory, and has no supervisor."""

    def __init__(self, plan: Plan, status: Status, path: Path | None = None, supervisor: int = 0) -> None:
        self.plan, self.status, self.path, self.supervisor = plan, status, path, supervisor
        self._document = Document(plan, status)
        self._columns: dict[tuple[str, str], Column] = {}
        self._slots, self._end = [(0, 0), (0, 0)], 0
        self._publishing = threading.RLock()  # any thread can run out of memory
        if path is None:
            self._map(mmap.mmap(-1, _MOST_BYTES, flags=mmap.MAP_PRIVATE))
            return
        with replacing(path, is_durable=False) as temporary:
            self._file = temporary.open("w+b", buffering=0)
            limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
            size = _MOST_BYTES if limit == resource.RLIM_INFINITY else min(_MOST_BYTES, limit // 8 * 8)
            memory = _mapped(self._file.fileno(), size)
            self._map(memory)
            self.publish()

    def _map(self, memory: mmap.mmap) -> None:
        self._cells = memoryview(memory).cast("q")
        self._allocate(_ANSWER_END)
        struct.pack_into("5q", memory, 0, _SIGNATURE, SCHEMA, os.getpid(), self.supervisor, UNSET)

    def _allocate(self, words: int) -> int:
        with self._publishing:  # or one thread would write to words that another has only begun to reserve
            if self._end + words > len(self._cells):
                raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
            if self.path:  # on a full disk, a mapped page that was not reserved would end the process
                os.posix_fallocate(self._file.fileno(), 8 * self._end, 8 * words)
            self._end += words
            return self._end - words

    def column(self, name: str, device: str, capacity: int) -> Column:
        """Return the column of a series. A new one is seen by others after the next `publish`."""
        if (name, device) not in self._columns:
            start = self._allocate(1 + 2 * capacity)
            self._columns[name, device] = Column(self._cells[start : start + 1 + 2 * capacity])
            self._document.columns.append((name, device, start))
        return self._columns[name, device]

    def gauges(self, device: str) -> memoryview:
        """Return the words that hold a device's PEAK_METRICS."""
        start = self._document.gauges[device] = self._allocate(len(PEAK_METRICS))
        return self._cells[start : start + len(PEAK_METRICS)]

    def change_plan(self, plan: Plan) -> None:
        self.plan = self._document.plan = plan

    def clear(self) -> None:
        for column in self._columns.values():
            column.clear()

    def beat(self, step: int) -> None:
        self._cells[_STEP], self._cells[_BEAT] = step, time.monotonic_ns()

    @property
    def step(self) -> int:
        return self._cells[_STEP]

    def mark(self, kind: MarkKind) -> None:
        self._cells[_MARKS + MARKS.index(kind)] += 1

    def pause(self, is_paused: bool) -> None:
        if self._cells[_IS_PAUSED] != BROKEN_OFF:
            self._cells[_IS_PAUSED], self._cells[_BEAT] = is_paused, time.monotonic_ns()

    def break_off(self, fault: str) -> None:
        """Say that no more samples will come. The header has room for that even if the disk is full."""
        self._cells[_IS_PAUSED], self.status.fault = BROKEN_OFF, fault
        with contextlib.suppress(Exception):
            self.publish()

    def publish(self) -> None:
        """Write the document. Two slots take turns, so a kill at any moment leaves one that is whole."""
        if not self.path:
            return
        with self._publishing:
            data = _encode(self._document)
            if len(data) > 8 * self._slots[1][1]:
                self._slots[1] = (self._allocate(len(data) // 4), len(data) // 4)
            self._slots.reverse()
            start = self._slots[0][0]
            self._cells[start:].cast("B")[: len(data)] = data
            self._cells[_DOCUMENT] = start

    def finish(self) -> None:
        """Tell the supervisor that the capture is complete. What was printed comes before the report."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        self.publish()
        self.pause(False)
        self._cells[_IS_FINISHED] = True
        self._ring()

    def close(self) -> None:
        """Release the file, for a process that goes on. Its mapping goes with the last column."""
        if self.path:
            self._file.close()

    def ask(self) -> Any:
        """Publish, and wait for the supervisor's answer as JSON. Raise `Unanswered` if none comes."""
        self.publish()
        cells, rounds = self._cells, 0
        patience = _ATTACHED_PATIENCE_SECONDS if self.plan.is_attached else _PATIENCE_SECONDS
        cells[_QUESTION] += 1
        while cells[_ANSWER] != cells[_QUESTION]:
            is_late = self.plan.role.runs_by_itself and rounds > 1000 * patience
            if is_late or (rounds % 100 == 0 and not self._ring()):
                raise Unanswered(is_supervised=is_late)
            time.sleep(0.001)
            rounds += 1
        return _decode(cells[_ANSWER_START:])

    def _ring(self) -> bool:
        """Wake the supervisor, and say whether there is one."""
        with contextlib.suppress(OSError):
            if self.supervisor and self.path and is_supervised(self.path.parent) is not False:
                os.kill(self.supervisor, DOORBELL)
                return True
        return False

    def recording(self) -> Recording:
        return Recording(self._document, self._cells)


def _mapped(descriptor: int, size: int) -> mmap.mmap:
    """Map a file over Python's own mapping, which would keep a descriptor until the collector frees it."""
    memory, place = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), ctypes.CDLL(None, use_errno=True).mmap
    place.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    place.restype, address = ctypes.c_void_p, ctypes.addressof(ctypes.c_char.from_buffer(memory))
    if (
        place(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0)
        != address
    ):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


def is_supervised(folder: Path) -> bool | None:
    """Say whether a supervisor holds the lock of a folder of captures. None where there are no locks."""
    try:
        with (folder / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        return False if isinstance(error, FileNotFoundError) else None
    return False


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else str(value) if isinstance(value, Path) else vars(value)


def _encode(value: object) -> bytes:
    text = json.dumps(value, default=_plain).encode()
    return struct.pack("q", len(text)) + text


def _decode(cells: memoryview) -> Any:
    return json.loads(bytes(cells[1:].cast("B")[: cells[0]]))


def read_header(path: Path) -> Header:
    with path.open("rb", buffering=0) as file:
        return Header(*memoryview(file.read(8 * len(Header._fields))).cast("q"))


def read_latest(path: Path, start: int) -> int | None:
    """Return the last value of the column at an offset, without reading the rest."""
    with path.open("rb", buffering=0) as file:
        (count,) = struct.unpack("q", os.pread(file.fileno(), 8, 8 * start))
        return struct.unpack("q", os.pread(file.fileno(), 8, 8 * (start + 2 * count)))[0] if count else None


def read_capture(path: Path) -> Recording:
    """Read the capture of a process that is running, or that has ended in any way."""
    from memleak.model.documents import from_plain  # which would slow the start of each measured process

    for _ in range(5):  # its process may be writing the document
        try:
            cells = memoryview(path.read_bytes()).cast("q")
            if cells[0] == _SIGNATURE and cells[1] <= SCHEMA:
                plain = _decode(cells[cells[_DOCUMENT] :])
                plain = from_schema_1(plain) if cells[1] == 1 else plain
                recording = Recording(from_plain(Document, plain, strict=False), cells)
                if all(len(one.steps) == len(one.values) for one in recording.series):
                    return recording
            is_newer = cells[1] > SCHEMA and cells[0] == _SIGNATURE
            problem = "is from a newer memleak" if is_newer else "is damaged"
        except OSError as error:
            problem = f"cannot be read: {error.strerror}"
        except (ValueError, TypeError, LookupError):
            problem = "is damaged or cut short"
    raise UsageError(f"The capture {path} {problem}.")


def fits_as_answer(value: object) -> bool:
    return len(_encode(value)) <= 8 * (_ANSWER_END - _ANSWER_START)


def answer(path: Path, question: int, value: object) -> None:
    """Give a waiting process its answer. This is the only write by anyone but that process."""
    if not fits_as_answer(value):
        raise ValueError("the answer would overwrite the capture's samples")
    with path.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), _encode(value), 8 * _ANSWER_START)
        os.pwrite(file.fileno(), struct.pack("q", question), 8 * _ANSWER)
