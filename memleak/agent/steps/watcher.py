"""Turns the calls that mark a program's steps into those of a session. Only `attach` imports torch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from memleak import workload as workload_hooks
from memleak.agent.steps import step_on
from memleak.agent.steps.counts import CallCounts
from memleak.agent.steps.evaluation import Evaluations
from memleak.agent.steps.kinds import Priority, StepKind
from memleak.capture.file import Capture, Unanswered
from memleak.system.faults import announce_fault, describe_fault
from memleak.system.stacks import raise_if_from_signal_handler

if TYPE_CHECKING:
    from memleak.agent.session import Session
    from memleak.agent.steps.calls import Calls

_FORWARD, _OPTIMIZER = Priority.FORWARD, Priority.OPTIMIZER  # an enum's members are slow to look up


class StopScript(BaseException):
    """Ends the script once `--steps` have been measured."""


class Watcher:
    """Counts the kind of step with the highest priority that it has seen."""

    def __init__(self, opener: "Callable[[], Session]", chosen: str | None, class_name: str | None) -> None:
        """`chosen` is what `--step-on` names. `class_name` is set if that can only be a module's class."""
        self.session: Session | None = None
        self.evaluations: Evaluations | None = None
        self.fault: str | None = None  # of memleak's own, which has ended the measuring
        self.capture: Capture | None = None  # is told of that
        self._set_compiler: Callable[[Any], Any] = lambda callback: None
        self.is_attached = False
        self._open_session, self._chosen, self._class_name = opener, chosen, class_name
        self._kind: StepKind | None = None
        self._hooks: Calls | None = None
        self._calls = CallCounts()
        self._lock = self._calls.lock
        self._is_stopped = False
        self._wants_steps = True
        step_on.on_return[:] = [self._count_chosen]
        by_hand = StepKind(Priority.BY_HAND, "calls of memleak.step()")
        workload_hooks.step_listeners[:] = [] if chosen else [lambda: self.count(by_hand)]

    def _count_chosen(self) -> None:
        self.count(StepKind(Priority.CHOSEN, f"calls of {self._chosen}"))

    def attach(self) -> None:
        """Begin to follow torch's calls."""
        if not self.is_attached:
            self.is_attached = True
            from memleak.agent.steps.calls import set_eval_frame
            from memleak.agent.steps.finder import ClassCalls, StepFinder

            self._set_compiler = set_eval_frame
            if self._class_name:
                self._hooks = ClassCalls(self._class_name, self._count_chosen)
            elif not self._chosen:
                self._hooks = StepFinder(self.count, self._calls)

    def start(self) -> "Session":
        """Begin to measure, so that what comes before the first step counts as set-up."""
        self.attach()
        if self.session is None:
            self.session = self._open_session()
            self.capture = self.session.capture
            self.session.begin(None)
        return self.session

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Run memleak's own work, whose faults the program must not see."""
        try:
            yield
        except Exception as error:
            self.give_up(error)

    def give_up(self, error: Exception) -> None:
        """End the measuring, and leave the program to run on."""
        raise_if_from_signal_handler(error)
        # A supervisor that has stopped answering has said so itself.
        is_said = self.fault or (isinstance(error, Unanswered) and not error.is_supervised)
        self.fault = self.fault or describe_fault(error)
        for close in (self.unhook, *(one.close for one in (self.evaluations, self.session) if one)):
            with contextlib.suppress(Exception):
                close()
        if self.capture:
            self.capture.break_off(self.fault)
        if not is_said:
            announce_fault(self.fault)

    def unhook(self) -> None:
        if self._hooks:
            self._hooks.close()

    def stop(self, seconds: float) -> None:
        """Count no more steps. Another thread is given `seconds` to end the one that it is counting."""
        self.is_attached = self._is_stopped = True
        if self._lock.acquire(timeout=seconds):
            self._lock.release()
        self.unhook()

    def count(self, kind: StepKind) -> None:
        is_outranked = self._kind is not None and kind.priority < self._kind.priority
        if is_outranked:
            if kind.priority is not _FORWARD or self._kind.priority is not _OPTIMIZER:  # type: ignore[union-attr]
                return
            self._calls.now += 1
            if self._calls.now <= self._calls.usual:
                return
        if self.fault or self._is_stopped or self._lock.locked():
            return
        with self._lock:  # which no exception from a signal handler can leave held
            compiler = self._set_compiler(None)  # the caller may be a compiled function
            try:
                if self._is_stopped or not self._take_step(kind, is_outranked):
                    return
            except Exception as error:
                self.give_up(error)
                return
            finally:
                self._set_compiler(compiler)
        if not self._wants_steps:
            from memleak.agent.steps.finder import has_optimizer

            # Forward passes ahead of an optimizer's first step are validation or accumulation.
            if not (kind.priority is Priority.FORWARD and has_optimizer()):
                raise StopScript

    def _take_step(self, kind: StepKind, is_outranked: bool) -> bool:
        """Return whether it was a step of the session's, and not of an evaluation's."""
        session = self.session or self.start()
        if is_outranked:
            session.call_done()
            if self.evaluations:
                self.evaluations.after_call(kind.label, self._calls.now)
            return False
        if kind.priority is _OPTIMIZER:
            if self.evaluations:
                self.evaluations.after_step(self._calls.now, session.repeats.count)
            if self._kind is kind:  # the calls before the first were steps themselves
                self._calls.end_step()
                self._calls.repeat = session.repeats.take
        if kind is not self._kind and kind != self._kind:
            self._change_kind(session, kind)
        self._wants_steps = self._wants_steps and session.step_done()
        return True

    def _change_kind(self, session: "Session", kind: StepKind) -> None:
        self._kind, self._wants_steps = kind, True  # first, or each interruption would start the count again
        if kind.priority is Priority.BY_HAND:
            self.unhook()
        session.count_as(
            kind.label,
            runs_model=kind.priority >= Priority.FORWARD,
            are_calls=kind.priority is Priority.FORWARD,
        )
