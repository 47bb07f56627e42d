"""Samples each process's memory against the clock, in a fixed amount of room however long the job is."""

import contextlib
import time
from dataclasses import dataclass, field
from typing import Literal

import psutil

from memleak.capture.file import read_latest
from memleak.capture.kinds import TENSOR
from memleak.capture.records import Role
from memleak.model.history import MARKS, History, Mark, MarkKind, Track
from memleak.supervisor.tree import Followed, Tree
from memleak.system.host_memory import private_bytes

_MOST_POINTS = 512  # of a track. Then each two become one
_MOST_TRACKS = 64
_SAVE_SECONDS = 10  # also the shortest history that is worth keeping
_Key = tuple[str, Literal["resident", "tensor"], str]


@dataclass
class HistoryRecorder:
    """Call `sample` often. It saves the history in the tree's folder now and then."""

    tree: Tree
    _started: float = field(default_factory=time.time)
    _origin: float = field(default_factory=time.monotonic)
    _seconds: float = -1  # of the last sample
    _saved: float = 0
    _width: int = 1  # the seconds that a point stands for
    _tracks: dict[_Key, dict[int, int]] = field(default_factory=dict)  # the highest value in each stretch
    _marks: dict[tuple[MarkKind, int], float] = field(default_factory=dict)  # the first in each stretch
    _counts: dict[MarkKind, int] = field(default_factory=lambda: dict.fromkeys(MARKS, 0))

    def sample(self) -> None:
        if int(seconds := time.monotonic() - self._origin) <= self._seconds:
            return
        self._seconds = seconds
        while seconds >= _MOST_POINTS * self._width:
            self._widen()
        point = int(seconds // self._width)
        for one in (self.tree.main, *self.tree.children):
            for key, value in _readings(one).items():
                if key in self._tracks or len(self._tracks) < _MOST_TRACKS:
                    track = self._tracks.setdefault(key, {})
                    track[point] = max(value, track.get(point, 0))
        for kind in MARKS:
            count = max(one.header.marks[kind] for one in self.tree.trainers)
            if count > self._counts[kind]:
                self._marks.setdefault((kind, point), round(seconds, 1))
            self._counts[kind] = count
        if seconds >= self._saved + _SAVE_SECONDS:
            self.save()

    def _widen(self) -> None:
        self._width *= 2
        for key, track in self._tracks.items():
            self._tracks[key] = {n // 2: max(track.get(n, 0), track.get(n ^ 1, 0)) for n in track}
        self._marks = {(kind, n // 2): at for (kind, n), at in reversed(self._marks.items())}

    @property
    def history(self) -> History:
        tracks = [
            Track(*key, [float(point * self._width) for point in track], [*track.values()])
            for key, track in self._tracks.items()
        ]
        marks = sorted((Mark(kind, at) for (kind, _), at in self._marks.items()), key=lambda one: one.seconds)
        return History(round(self._started, 1), round(self._seconds, 1), tracks, marks)

    def save(self) -> None:
        if self._seconds >= _SAVE_SECONDS and self._tracks:
            self._saved = self._seconds
            with contextlib.suppress(OSError):  # the verdict does not need it
                self.tree.folder.write_history(self.history)


def _readings(one: Followed) -> dict[_Key, int]:
    readings: dict[_Key, int] = {}
    recording = one.recording
    if recording.plan.role is Role.EVALUATION:  # which is no process of its own
        return readings
    with contextlib.suppress(psutil.Error, OSError):  # it has just ended
        if one.process and (resident := private_bytes(one.process)):
            readings[one.name, "resident", "host"] = resident
        has_tensors = readings and recording.plan.role is not Role.HELPER
        for device, start in recording.starts_of(TENSOR).items() if has_tensors else ():
            if (size := read_latest(one.path, start)) is not None:
                readings[one.name, "tensor", device] = size
    return readings
