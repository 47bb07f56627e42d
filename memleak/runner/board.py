"""A small shared file on which a worker shows its progress. It outlives a crash, and ranks vote on it."""

import mmap
import time
from collections.abc import Sequence
from pathlib import Path

from memleak.model.results import Series

_BEAT, _STEP, _IS_PAUSED, _HAS_STARTED, _ROUND, _SAMPLES, _ENDED_AT = range(7)
_VOTES, _VOTE_SIZE = 8, 3
_HEADER = 16
_CAPACITY = 32768


class Board:
    def __init__(self, path: Path, *, create: bool = False) -> None:
        if create:
            path.write_bytes(bytes(8 * (_HEADER + _CAPACITY)))
        with path.open("r+b") as file:
            self._cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def show_step(self, step: int, live_bytes: int) -> None:
        cells = self._cells
        cells[_BEAT] += 1
        if cells[_HAS_STARTED] and step == cells[_STEP]:  # an extra step of the diagnosis
            return
        cells[_STEP], cells[_HAS_STARTED] = step, 1
        cells[_HEADER + cells[_SAMPLES] % _CAPACITY] = live_bytes
        cells[_SAMPLES] += 1

    def show_pause(self, is_paused: bool) -> None:
        self._cells[_IS_PAUSED] = is_paused
        self._cells[_BEAT] += 1

    def show_end(self) -> None:
        self._cells[_ENDED_AT] = time.monotonic_ns()

    @property
    def beat(self) -> int:
        return self._cells[_BEAT]

    @property
    def step(self) -> int | None:
        """The last step that finished, or None during set-up."""
        return self._cells[_STEP] if self._cells[_HAS_STARTED] else None

    @property
    def is_paused(self) -> bool:
        return bool(self._cells[_IS_PAUSED])

    @property
    def ended_at(self) -> int:
        return self._cells[_ENDED_AT]

    def series(self, device: str) -> list[Series]:
        """Return the latest tensor samples."""
        total, last = self._cells[_SAMPLES], self._cells[_STEP]
        kept = range(max(0, total - _CAPACITY), total)
        values = [self._cells[_HEADER + index % _CAPACITY] for index in kept]
        steps = list(range(last - len(values) + 1, last + 1))
        return [Series("tensor", device, "bytes", steps, values)] if values else []

    def exchange(self, vote: Sequence[int], everyone: Sequence["Board"]) -> list[list[int]]:
        """Post a vote, and wait for those of all ranks. The workload's collectives are not involved."""
        number = self._cells[_ROUND] + 1
        start = _VOTES + _VOTE_SIZE * (number % 2)  # a fast rank may post again before a slow one has read
        for offset, value in enumerate(vote):
            self._cells[start + offset] = int(value)
        self._cells[_ROUND] = number
        while waiting := [board for board in everyone if board._cells[_ROUND] < number]:
            if any(board.ended_at and board._cells[_ROUND] < number for board in waiting):
                raise RankEnded
            time.sleep(0.0005)
        return [list(board._cells[start : start + _VOTE_SIZE]) for board in everyone]


class RankEnded(Exception):
    """Another rank stopped, so no vote will come from it."""
