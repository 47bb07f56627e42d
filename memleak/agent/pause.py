"""Marks memleak's own work, so that no timeout ends it and a script's budget counts it."""

from memleak.agent.clock import own_time
from memleak.capture.file import Capture


class Pause:
    """A context that can be entered again, also within itself."""

    def __init__(self, capture: Capture) -> None:
        self._capture, self._starts = capture, list[float]()

    def __enter__(self) -> None:
        self._capture.pause(True)
        self._starts.append(own_time())

    def __exit__(self, *_: object) -> None:
        start = self._starts.pop()
        if not self._starts:
            self._capture.status.diagnoses.seconds += own_time() - start
            self._capture.pause(False)
