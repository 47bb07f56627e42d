"""The forward calls between a script's optimizer steps."""

import sys
import threading
from collections.abc import Callable


class CallCounts:
    """A watcher shares these with its finder, which takes the short way through a step like the last two."""

    __slots__ = ("last", "lock", "now", "repeat", "repeated", "usual")

    def __init__(self) -> None:
        self.now, self.last, self.usual = 0, sys.maxsize, 1  # in this step, in the last, and in training
        self.repeated = -1  # the calls of a step that may take the short way
        self.repeat: Callable[[], bool] = bool  # counts such a step, unless it needs a closer look
        self.lock = threading.Lock()  # held while a step is counted

    def end_step(self) -> None:
        self.repeated = self.now if self.now == self.last else -1
        self.now, self.last, self.usual = 0, self.now, min(self.now, self.last)
