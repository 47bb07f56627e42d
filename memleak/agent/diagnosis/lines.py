"""Finds the lines that move a counter, by reading it between the lines of the user's code."""

import sys
import time
from collections import Counter
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import Any

from memleak.agent.diagnosis.investigation import PHASE_SECONDS, Gains, take_steps
from memleak.system.stacks import Stack, is_user_file, stack_of


class _LineMeter:
    """Blames each change of a counter on the user's line that was running."""

    def __init__(self, read: Callable[[], int], seconds: float) -> None:
        self.changes: Counter[Stack] = Counter()
        self._read = read
        self._line: Stack = ()
        self._last = 0
        self._budget = seconds  # of CPU time, for the readings: one step may run thousands of lines

    def resume(self) -> None:
        self._line = ()
        for frame, _ in walk_stack(sys._getframe()):  # under `watch`, the script's frames already run
            if is_user_file(frame.f_code.co_filename):
                frame.f_trace = self._trace
                self._line = self._line or stack_of(frame)[:1]
        self._last = self._read()
        sys.settrace(self._trace)

    def pause(self, previous: Any) -> None:
        sys.settrace(previous)
        self._settle()
        for frame, _ in walk_stack(sys._getframe()):
            if frame.f_trace == self._trace:
                frame.f_trace = previous

    def _settle(self) -> None:
        if self._budget > 0:
            start, now = time.thread_time(), self._read()
            if self._line:
                self.changes[self._line] += now - self._last
            self._last, self._budget = now, self._budget - (time.thread_time() - start)

    def _trace(self, frame: FrameType, event: str, argument: object) -> Any:
        if not is_user_file(frame.f_code.co_filename):
            return None
        self._settle()
        running = stack_of(frame.f_back if event == "return" else frame)
        self._line = tuple(entry for entry in running if is_user_file(entry[0]))[:1] or self._line
        return self._trace


def changes_by_line(
    count: int, read: Callable[[], int], seconds: float, until: Callable[[], bool] = bool
) -> Gains:
    """Take up to `count` steps within about `seconds`, and only `until` that holds."""
    meter, previous = _LineMeter(read, min(max(1, seconds), PHASE_SECONDS)), sys.gettrace()
    meter.resume()
    try:
        steps = yield from take_steps(count, seconds, until)
    finally:
        meter.pause(previous)
    return steps, meter.changes
