"""The short way through a step whose counters are all those of the one before, as most are."""

import time
from collections.abc import Callable

from memleak.agent.probes.tensor_usage import TensorUsage
from memleak.capture.file import Capture


class Repeats:
    """Counts such steps, for the session to take up later. Any more Python would run with cold caches."""

    __slots__ = ("_beat", "_deadline", "_most", "_repeat", "_stamp", "_step", "count")

    def __init__(self, capture: Capture) -> None:
        self._beat, self._deadline = capture.beat, 0.0
        self._repeat: Callable[[int], bool] = bool
        self.count = self._most = self._stamp = self._step = 0

    def allow(self, usage: TensorUsage, step: int, due: int, deadline: float) -> None:
        """Take the steps after `step` and before `due`, until a monotonic time."""
        assert usage.probe.repeat_step is not None
        self._repeat, self._stamp, self._step, self._deadline = (
            usage.probe.repeat_step,
            usage.stamp,
            step,
            deadline,
        )
        self._most = due - step - 1

    def take(self) -> bool:
        count = self.count
        if count < self._most and time.monotonic() < self._deadline and self._repeat(self._stamp + count):
            self.count = count + 1
            self._beat(self._step + count + 1)
            return True
        return False

    def cut(self) -> None:
        """Have the next step take the long way. Another thread may call it."""
        self._most = 0

    def end(self) -> int:
        """Allow no more, and return how many were taken."""
        count, self.count, self._most = self.count, 0, 0
        return count
