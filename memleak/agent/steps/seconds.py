"""Counts the seconds in which a program works, where it has no other step."""

import ast
import contextlib
import sys
import threading
import traceback
from typing import TYPE_CHECKING

import psutil

from memleak.agent.probes import registry
from memleak.agent.source import is_call_of_own, is_endless, nodes_that_run, places_of, user_frames
from memleak.agent.step_kinds import Priority, StepKind
from memleak.agent.steps.watcher import Watcher
from memleak.system.stacks import is_third_party_file

if TYPE_CHECKING:
    from memleak.agent.session import Session

SECONDS = StepKind(Priority.SECOND, "seconds")
_FEWEST = 5  # so that a short set-up pays nothing
_FEWEST_AFTER_A_TRIAL = 15  # since the last of a few forward calls, such as a server makes as it starts
_LONGER = 4  # times the longest step so far, which no further one will take


class Seconds:
    """A second counts if a tensor was allocated in it, or memory rose. Idling says nothing of health."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._process = watcher, psutil.Process()
        self._allocations = self._resident = self._busy = self._step = self._longest = self._modules = 0
        self._has_counted = False
        self._has_worked()

    def _has_worked(self) -> bool:
        before, modules, self._modules = (self._allocations, self._resident), self._modules, len(sys.modules)
        self._allocations = registry.allocations()
        self._resident = max(self._resident, self._process.memory_info().rss)
        return (
            self._allocations,
            self._resident,
        ) != before and self._modules == modules  # importing is set-up

    def tick(self) -> bool:
        """Call it once a second, for as long as it returns True."""
        watcher = self._watcher
        session, kind = watcher.session, watcher.kind
        if watcher.fault or session is None:
            return False
        if kind is not None and kind is not SECONDS:
            if kind.priority >= Priority.OPTIMIZER:
                return False
            if (step := session.capture.step) != self._step:
                self._step, self._longest, self._busy = step, max(self._longest, self._busy) * (step > 0), 0
            if self._has_counted or kind.priority is not Priority.FORWARD or step > 0:
                self._note_stepless_work(session)
                return True
        if self._has_worked():
            self._busy += 1
            if kind is SECONDS or self._busy >= (_FEWEST_AFTER_A_TRIAL if kind else _FEWEST):
                self._has_counted = True
                watcher.count_instead(SECONDS, self._busy - 1)
                self._has_worked()  # what memleak itself did is no work of the program's
        return True

    def _note_stepless_work(self, session: "Session") -> None:
        """What was counted may have been a warm-up, and the real work of another kind."""
        self._busy += self._has_worked()
        progress = session.status.progress
        seconds = self._busy * (self._busy >= max(_FEWEST_AFTER_A_TRIAL, _LONGER * self._longest))
        if seconds != progress.stepless_seconds:
            progress.stepless_seconds = seconds
            with contextlib.suppress(RuntimeError, OSError):  # a step is changing it, and will publish it
                session.capture.publish()


def may_be_setting_up() -> bool:
    """Say whether the main thread can go on to other work, such as training after it has loaded its data."""
    main = threading.main_thread()
    innermost = sys._current_frames().get(main.ident or 0)
    for frame in user_frames(innermost):
        for place in places_of(frame):
            if place.is_in_loop and is_endless(place.parent):
                return False
            rest: list[ast.stmt] = [] if place.is_in_loop else place.block[place.position + 1 :]
            if any(map(is_call_of_own, nodes_that_run(rest))):
                return True
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(innermost)) if innermost else ()
    return any(is_third_party_file(file) and "/torch/" not in file for file in files)
