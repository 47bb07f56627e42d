"""Ends a long run once the job has shown all that it has, or the time is up."""

import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from memleak.agent.clock import Clock
from memleak.agent.fit.code_ahead import CodeAhead
from memleak.agent.fit.history import History
from memleak.agent.fit.optimizers import Optimizers
from memleak.agent.fit.trainers import Trainers
from memleak.agent.steps.watcher import StopScript
from memleak.analysis.trend import LEAST_STEPS, MIN_STEPS
from memleak.capture.fit_runs import Account, Length, Order
from memleak.capture.kinds import LONG_PATIENCE, PATIENCE
from memleak.capture.records import Plan
from memleak.emulator.notes import current_line
from memleak.system.files import replacing
from memleak.system.host_memory import available_bytes
from memleak.system.stacks import is_own_work, stack_of

if TYPE_CHECKING:
    from memleak.agent.session import Session

_LEAST_SHARE = 1 / 6  # of the time. Nothing announces a larger batch, so cheap steps go on for this long
_TRAINING_SHARE = 1 / 2  # of the time, after which a trainer is hurried on, so that the rest has its turn
_LOOK_SECONDS = 0.25  # between two looks at what is unseen
_GRACE_SECONDS = 5  # for the last step and a diagnosis, before a step is interrupted
_PEER_STEPS = 2  # by which another rank may be ahead
_HOST_SHARE = 1 / 4  # of the host's free memory, that a growing job must leave
_SIGNAL = signal.SIGRTMAX - 2


class _Decision(NamedTuple):
    step: int
    is_final: bool  # or a trainer only ends its loop


class Stopping:
    """The first rank decides, and the others read its decision."""

    def __init__(self, plan: Plan, order: Order, account: Account, history: History) -> None:
        self._order, self._account, self._history, self._seconds = (
            order,
            account,
            history,
            plan.settings.max_time,
        )
        has_peers = bool(plan.settings.ranks)
        self._is_first, self._lead = not (has_peers and plan.rank), _PEER_STEPS * has_peers
        self._shared: Path | None = order.folder / "decision" if has_peers else None
        self._optimizers, self._trainers, self.code = Optimizers(), Trainers(), CodeAhead()
        self._clock, self._next_look, self._host_bytes = Clock(), 0.0, available_bytes()
        self.has_untrained = False  # parameters, after the latest step
        self._decision, self._was_cut, self._interrupted_at = _Decision(0, False), False, ""

    def after_step(self, session: "Session") -> None:
        steps, length = self._history.steps, self._order.length
        if length is not Length.LONG:
            if isinstance(length, int) and steps + 1 >= length:
                session.stop_after_next_step()
            return
        self.code.after_step()
        if steps.bit_count() == 1 or self.has_untrained:  # the optimizers may be gone by the end
            self.has_untrained = bool(self._optimizers.unseen())
        if steps == 1:
            self._clock = Clock()
        if steps == self._order.short_steps:
            self._interrupt_when_late(session)
        if self._shared and not self._is_first and self._shared.exists():
            self._decision = _Decision(*map(int, self._shared.read_text().split()))  # type: ignore[arg-type]
        elif self._is_first and self._decision.step < steps and not self._decision.is_final:
            self._decide(session)
        if self._decision.is_final and steps >= self._decision.step:
            session.stop_after_next_step()
        elif steps == self._decision.step:
            self._history.has_hurried = True
            self._trainers.hurry()

    def _decide(self, session: "Session") -> None:
        steps = self._history.steps
        if steps + 1 < self._order.short_steps or time.monotonic() < self._next_look:
            return
        self._next_look, share = time.monotonic() + _LOOK_SECONDS, self._clock.read(steps) / self._seconds
        self._was_cut = share >= 1 or self._has_grown_enough()
        if not (self._was_cut or self._has_shown_all(session, share)):
            return
        self._decision = _Decision(steps + self._lead, self._was_cut or not self._trainers.are_running)
        if self._shared:
            with replacing(self._shared, is_durable=False) as temporary:
                temporary.write_text(f"{self._decision.step} {self._decision.is_final:d}")

    def _has_grown_enough(self) -> bool:
        """Training that still grows after it has filled the card leaks. Generation may grow for longer."""
        history, full_at = self._history, self._history.full_at
        patience = MIN_STEPS if self._optimizers.have_stepped else LONG_PATIENCE
        is_past_full = full_at is not None and history.is_rising and history.steps >= full_at + patience
        return is_past_full or available_bytes() < _HOST_SHARE * self._host_bytes

    def _has_shown_all(self, session: "Session", share: float) -> bool:
        history, trainers = self._history, self._trainers
        if history.steps < self._decision.step + LEAST_STEPS or history.is_rising or trainers.are_hurried:
            return False
        is_settled = history.is_level and (share >= _LEAST_SHARE or history.steps >= PATIENCE)
        if (
            not (is_settled or (trainers.are_running and share >= _TRAINING_SHARE))
            or self._optimizers.unseen()
        ):
            return False
        return trainers.are_running or not (self.code.is_in_library_loop or self.code.calls(session.workload))

    def _interrupt_when_late(self, session: "Session") -> None:
        """A validation, or what follows the loop, may take no step for a long time."""

        def interrupt(_: int, frame: FrameType | None) -> None:
            if not (session.status.progress.has_ended or is_own_work(stack_of(frame))):
                if session.status.stop is None and not self._account.was_interrupted:
                    self._account.was_interrupted, self._interrupted_at = True, current_line()
                    self._describe_cut(session)
                raise StopScript

        def wait() -> None:
            seconds = self._clock.read(self._history.steps)
            time.sleep(max(0, self._seconds - seconds) + _GRACE_SECONDS + 3 * seconds / self._history.steps)
            while True:
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
                time.sleep(1)

        if threading.current_thread() is threading.main_thread():
            signal.signal(_SIGNAL, interrupt)
            threading.Thread(target=wait, name="memleak-deadline", daemon=True).start()

    def describe(self, session: "Session") -> None:
        """Say in the account what the run covers, and what it is known to have missed."""
        account, counted = self._account, self._history.counted
        account.has_trained = self._optimizers.have_stepped
        if self._order.length is not Length.LONG or account.was_interrupted:
            return
        if account.is_whole and self._history.has_hurried:
            seen = "with any validation and save run early"
            account.covers = f"{counted} of training, {seen}, and then the rest of the job to its end"
            account.unseen = self._trainers.missed
        elif self._was_cut and not account.is_whole:
            self._describe_cut(session)
        elif not account.is_whole:
            account.covers = (
                f"the first {counted}. By then all of the loop had run, and memory no longer rose"
            )

    def _describe_cut(self, session: "Session") -> None:
        account, history, code = self._account, self._history, self.code
        seconds = self._clock.read(history.steps)
        account.covers = (
            f"the first {history.counted}, which took {seconds:.0f} s. The job had not ended by then"
        )
        if not self._is_first:  # only the first rank saves and validates, as a rule
            return
        trains = self._optimizers.have_stepped
        account.unseen = [*self._optimizers.unseen(), *self._trainers.unseen(), *self._trainers.missed]
        account.unseen += code.unseen(session.workload, trains=trains)
        if history.is_rising:
            account.unseen.append("the highest peak, since memory was still rising")
        if place := self._interrupted_at or (code.is_in_library_loop and not trains and current_line()):
            account.unseen.append(f"the end of the call at {place}")
