"""Follows a job that the supervisor has started, until it is over or must be ended."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import psutil

from memleak.capture.file import BROKEN_OFF
from memleak.capture.records import Cause, Plan, Stop
from memleak.supervisor.answering import Answering
from memleak.supervisor.finishing import Finishing
from memleak.supervisor.launcher import Launcher
from memleak.supervisor.start_up import StartUp
from memleak.supervisor.tree import Root
from memleak.supervisor.unarmed import why_unarmed
from memleak.system.host_memory import available_bytes
from memleak.system.tasks import STACK_SIGNAL

_OWN_WORK_SECONDS = 300  # for memleak's start while it gets on, and for a diagnosis, whatever --timeout is
_GRACE_SECONDS = 5  # for the others to report after a rank has failed, and for a finished script to exit
_START_SECONDS = 30  # for what a command has left running in the background to show that it is a job
_NEAR_POLL_SECONDS = 0.05  # while the host's memory is about to run out
_LAST_BYTES = 128 * 1024**2


@dataclass
class Following:
    launcher: Launcher
    plan: Plan
    roots: list[Root]
    answering: Answering
    finishing: Finishing
    timeout: float | None
    on_progress: Callable[[Plan, int], None]
    is_real: bool
    are_peers: bool  # the roots are the ranks of one job
    unarmed: str | None = None  # why nothing is measured, if that stays so

    def until_over(self) -> Cause:
        """Answer the job's questions, and return what is to end it."""
        launcher, roots, timeout = self.launcher, self.roots, self.timeout
        beats, idle, since_failure, since_end, last = None, 0.0, 0.0, 0.0, time.monotonic()
        start_up = StartUp(launcher.pid, timeout or _OWN_WORK_SECONDS, max(timeout or 0, _OWN_WORK_SECONDS))
        while True:
            launcher.wait(_NEAR_POLL_SECONDS if self.answering.host.is_near else None)
            waited, last = min(time.monotonic() - last, 1), time.monotonic()  # no more, in case of Ctrl-Z
            running = self._serve()
            headers = [one.header for root in roots for tree in root.live for one in tree.trainers]
            earlier, beats = beats, [header.beat for header in headers]
            idle = idle + waited if beats == earlier else 0
            is_paused = any(header.is_paused for header in headers)
            has_broken_off = any(
                tree.main.header.is_paused == BROKEN_OFF for one in roots for tree in one.live
            )
            has_exited = len(launcher.exits) == len(roots)
            since_end += waited * (not running)
            is_over = not running and (
                not self.plan.role.runs_by_itself or has_exited or idle > _GRACE_SECONDS
            )
            if is_over and since_end > _GRACE_SECONDS and launcher.was_interrupted and self._has_programs():
                # Its shell has gone, and it is still saving or has never had the signal.
                self.finishing.stop = self.finishing.stop or Stop.INTERRUPTED
            if self.finishing.is_done(waited):
                return Cause.OPERATOR
            if is_over and not (self.finishing.stop or self._awaits_programs(since_end)):
                return Cause.ITSELF
            if launcher.is_lost and not (self.is_real and launcher.running):
                return Cause.LOST
            if has_broken_off and launcher.is_isolated:
                return Cause.SUPERVISOR
            has_started = any(root.main.header.pid != os.getpid() for root in roots)
            if not has_started and (launcher.is_isolated or not launcher.running) and start_up.hangs(waited):
                _ask_for_stacks([launcher.pid])
                return Cause.START_UP
            is_late = timeout and idle > (max(timeout, _OWN_WORK_SECONDS) if is_paused else timeout)
            if has_started and is_late and not has_broken_off:
                mains = (tree.main for root in roots for tree in root.live)
                _ask_for_stacks(
                    one.header.pid for one in mains if one.process and not one.recording.plan.is_command
                )
                return Cause.TIMEOUT
            if self.are_peers and not is_paused and self._has_failed_rank(running):
                since_failure += waited
            if since_failure > _GRACE_SECONDS and running:
                return Cause.SUPERVISOR
            if launcher.is_isolated and (launcher.was_interrupted or _is_using_up_memory()):
                return Cause.INTERRUPT if launcher.was_interrupted else Cause.MEMORY

    def _serve(self) -> list[Root]:
        """Return the roots that have neither exited nor finished."""
        self.answering.poll()
        for index, (_, ended_at) in self.launcher.exits.items():
            self.roots[index].ended_at = ended_at
        running = [root for root in self.roots if root.is_measuring]
        self.answering.answer(running)
        self.on_progress(self.plan, max(tree.main.header.step for tree in (running or self.roots)[0].live))
        if self.plan.is_command and not (self.unarmed or any(root.programs for root in self.roots)):
            self.unarmed = why_unarmed(self.launcher.pid)
        return running

    def _awaits_programs(self, seconds: float) -> bool:
        """Say whether the work goes on in the background, `seconds` after what started it has ended."""
        programs = [one for root in self.roots for one in root.programs]
        live = [one for one in programs if one.is_measuring]
        if self.launcher.was_interrupted:
            return self._has_programs()
        if any(root.has_steps for root in self.roots):
            return seconds < _GRACE_SECONDS and any(one.has_steps for one in live)
        if any(one.has_steps or one.main.recording.plan.rank is not None for one in live):
            return True
        if any(code for code, _ in self.launcher.exits.values()):
            return False
        if any(one.has_steps for one in programs):  # so anything else may be a helper that never ends
            return self._has_descendants(younger_than=_START_SECONDS)
        return bool(live) or (self.plan.is_command and seconds < _START_SECONDS and self._has_descendants())

    def _has_programs(self) -> bool:
        return any(root.live[1:] for root in self.roots)

    def _has_descendants(self, younger_than: float = math.inf) -> bool:
        with contextlib.suppress(psutil.Error):
            orphans = psutil.Process(self.launcher.pid).children()
            return any(time.time() - one.create_time() < younger_than for one in orphans)
        return False

    def _has_failed_rank(self, running: list[Root]) -> bool:
        """Say whether the other ranks may be waiting for one that has ended. A script's may go on alone."""
        for index, root in enumerate(self.roots):
            main, (code, _) = root.main, self.launcher.exits.get(index, (None, 0))
            has_succeeded = not main.recording.status.failure if main.header.is_finished else code == 0
            if root not in running and not (self.plan.role.runs_by_itself and has_succeeded):
                return True
        return False


def _ask_for_stacks(pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, STACK_SIGNAL)
    time.sleep(0.3)


def _is_using_up_memory() -> bool:
    with contextlib.suppress(psutil.Error):
        if available_bytes() < _LAST_BYTES:
            children = psutil.Process().children(recursive=True)
            return sum(child.memory_info().rss for child in children) > 8 * _LAST_BYTES
    return False
