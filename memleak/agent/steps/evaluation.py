"""Records the forward calls that follow an optimizer step, once they are more than a training step makes."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from memleak.agent.step_kinds import StepKind
from memleak.capture.records import Stop
from memleak.system.stacks import Stack, is_user_file, stack_of

if TYPE_CHECKING:
    from memleak.agent.session import Session

_FEWEST_CALLS = 16
Opener = Callable[[str, int], "Session"]  # is given a name, and the frames that are shared with training


class Evaluations:
    """Gives such a stretch a session of its own, which is discarded if training goes on.

    A stretch like an earlier one from the same lines is accumulation, a rollout or the next validation.
    """

    def __init__(self, opener: Opener) -> None:
        self._open, self._steps = opener, 0
        self._training: Stack = ()
        self._stack: Stack | None = None  # of the stretch that is under way
        self._longest: dict[Stack, int] = {}
        self._session: Session | None = None

    def after_step(self, calls: int, unseen_steps: int) -> None:
        """So many forward calls came before this step, and so many steps took the short way."""
        if self._stack is not None:
            self._longest[self._stack], self._stack = max(calls, self._longest.get(self._stack, 0)), None
            self.discard()
        self._steps += 1 + unseen_steps
        if not self._training or self._steps >= _FEWEST_CALLS:
            self._training, self._steps = stack_of(sys._getframe())[::-1], 0

    def after_call(self, kind: StepKind, calls: int) -> None:
        """It is told only of the calls beyond those that a step usually makes."""
        if self._session:
            self._session.step_done()
        elif self._stack is None and calls >= _FEWEST_CALLS:
            self._stack = tuple(frame for frame in stack_of(sys._getframe()) if is_user_file(frame[0]))
        elif self._stack is not None and calls > _FEWEST_CALLS + 2 * self._longest.get(self._stack, 0):
            self._session = self._open(self._name(), self._shared_depth())
            self._session.count_as(kind)

    def _name(self) -> str:
        places = (f" at {file.rpartition('/')[2]}:{line}" for file, line, _ in self._stack or ())
        return f"the last evaluation{next(places, '')}"

    def _shared_depth(self) -> int:
        """Frames are those of training up to the first that has moved on to another line."""
        now = stack_of(sys._getframe())[::-1]
        same = (depth for depth, (a, b) in enumerate(zip(now, self._training, strict=False), 1) if a != b)
        return next(same, len(now))

    def discard(self) -> None:
        if session := self._session:
            self._session = None
            session.close()
            session.capture.beat(0)
            session.capture.finish()
            session.capture.close()

    def finish(self, stop: Stop, error: BaseException | None) -> None:
        if session := self._session:
            self._session = None
            with session:
                session.finish(stop, error)
            session.capture.finish()

    def close(self) -> None:
        """End the session without a word, as a forked child must."""
        if self._session:
            self._session.close()
