"""Turns the calls that mark a program's steps into those of a session. Only `attach` imports torch."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from memleak import workload as workload_hooks
from memleak.agent.step_kinds import Priority, StepKind, has_optimizer
from memleak.agent.steps import step_on
from memleak.agent.steps.counts import CallCounts
from memleak.agent.steps.evaluation import Evaluations
from memleak.capture.file import Capture, Unanswered
from memleak.capture.records import Plan, Role
from memleak.system.faults import announce_fault, describe_fault
from memleak.system.stacks import raise_if_from_signal_handler

if TYPE_CHECKING:
    from memleak.agent.session import Session
    from memleak.agent.steps.calls import Calls
    from memleak.agent.steps.marks import Marks
    from memleak.agent.steps.requests import Requests

_FORWARD, _OPTIMIZER = Priority.FORWARD, Priority.OPTIMIZER  # an enum's members are slow to look up
_TURN_SECONDS = 1  # for which a thread waits while another's step is counted, before its own is left out
_EVALUATION_CALLS = 4  # beyond those of a step


class StopScript(BaseException):
    """Ends the script once `--steps` have been measured."""


class Watcher:
    """Counts the kind of step with the highest priority that it has seen."""

    def __init__(self, opener: "Callable[[], Session]", plan: Plan, class_name: str | None = None) -> None:
        """`class_name` is set if what `--step-on` names can only be a module's class."""
        self.session: Session | None = None
        self.evaluations: Evaluations | None = None
        self.kind: StepKind | None = None
        self.fault: str | None = None  # of memleak's own, which has ended the measuring
        self.capture: Capture | None = None  # is told of that
        self.on_enough: Callable[[StepKind], None] = lambda kind: None  # after each step that is not needed
        self.is_overdue = False  # so the next step is enough
        self._set_compiler: Callable[[Any], Any] = lambda callback: None
        self.is_attached = False
        self._open_session, self._plan, self._class_name = opener, plan, class_name
        self._chosen = plan.step_on
        self._hooks: Calls | None = None
        self._requests: Requests | None = None
        self._marks: Marks | None = None
        self._calls = CallCounts()
        self._lock, self._counting_thread = self._calls.lock, 0
        self._is_stopped = False
        self._wants_steps = True
        step_on.on_return[:] = [self._count_chosen]
        by_hand = StepKind(Priority.BY_HAND, "calls of memleak.step()")
        workload_hooks.step_listeners[:] = [] if self._chosen else [lambda: self.count(by_hand)]

    def _count_chosen(self) -> None:
        self.count(StepKind(Priority.CHOSEN, f"calls of {self._chosen}"))

    def attach(self) -> None:
        """Begin to follow torch's calls."""
        if not self.is_attached:
            self.is_attached = True
            from memleak.agent.steps.calls import Calls, set_eval_frame
            from memleak.agent.steps.finder import ClassCalls, StepFinder

            self._set_compiler = set_eval_frame
            if self._class_name:
                self._hooks = ClassCalls(self._class_name, self._count_chosen)
            elif step_on.awaited:  # it has been defined by the time that a model runs
                self._hooks = Calls()
                self._hooks.of_modules(self._patch_awaited, is_outermost_only=True)
            elif not self._chosen:
                self._hooks = StepFinder(self.count, self._calls)
            if self._plan.counts_requests and not self._chosen:
                from memleak.agent.steps.requests import Requests

                self._requests = Requests(self.count, waits_for_imports=not self._plan.is_attached)

    def _patch_awaited(self, _: object) -> None:
        with self.guarded():
            if not step_on.patch_awaited() and self._hooks:
                self._hooks.close()

    def start(self) -> "Session":
        """Begin to measure, so that what comes before the first step counts as set-up."""
        if self.session or (self._lock.locked() and self._counting_thread == threading.get_ident()):
            return self._start()
        with self._lock:  # another thread's step would open a second session
            self._counting_thread = threading.get_ident()
            return self._start()

    def _start(self) -> "Session":
        self.attach()
        if self.session is None:
            self.session = self._open_session()
            self.capture = self.session.capture
            if self._plan.counts_requests:
                from memleak.agent.steps.marks import Marks

                self._marks = Marks(self.capture)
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
        if not (is_said or self._plan.is_attached):  # whose report says it, in another terminal
            announce_fault(self.fault)

    def unhook(self) -> None:
        for hooks in (self._hooks, self._requests, self._marks):
            if hooks:
                hooks.close()

    def stop(self, seconds: float) -> None:
        """Count no more steps. Another thread is given `seconds` to end the one that it is counting."""
        self.is_attached = self._is_stopped = True
        self._wait_for_turn(seconds)

    def _wait_for_turn(self, seconds: float) -> bool:
        if is_free := self._lock.acquire(timeout=seconds):
            self._lock.release()
        return is_free

    def count_instead(self, kind: StepKind, earlier: int) -> None:
        """Count it even if a kind of higher priority was seen, which has not come again."""
        if self.kind and self.kind is not kind and not self._lock.locked():
            self.kind = None
        self.count(kind, earlier)

    def count(self, kind: StepKind, earlier: int = 0) -> None:
        """If it is a new kind, the `earlier` ones that were not counted stand for its warm-up."""
        if self._requests and kind.priority is _FORWARD:
            self._requests.after_forward()
        is_outranked = self.kind is not None and kind.priority < self.kind.priority
        if is_outranked:
            if kind.priority is not _FORWARD or self.kind.priority is not _OPTIMIZER:  # type: ignore[union-attr]
                return
            self._calls.now += 1
            if self._calls.now <= self._calls.usual:
                return
        if self.fault or self._is_stopped:
            if self.capture and self.capture.status.progress.runs_on and kind == self.kind:
                self.capture.beat(self.capture.step)  # which shows that it has not been stopped
            return
        thread = threading.get_ident()
        if self._lock.locked() and (
            thread == self._counting_thread or not self._wait_for_turn(_TURN_SECONDS)
        ):
            return
        with self._lock:  # which no exception from a signal handler can leave held
            compiler = self._set_compiler(None)  # the caller may be a compiled function
            try:
                self._counting_thread = thread
                if self._is_stopped or not self._take_step(kind, is_outranked, earlier):
                    return
            except Exception as error:
                self.give_up(error)
                return
            finally:
                self._set_compiler(compiler)
        if self.is_overdue or not (self._wants_steps or self._may_count_another(kind)):
            self.on_enough(kind)

    def _may_count_another(self, kind: StepKind) -> bool:
        """Forward calls ahead of an optimizer's first step are validation or accumulation."""
        if kind.priority >= _OPTIMIZER:
            return False
        is_in_request = kind.priority is _FORWARD and self._requests and self._requests.may_take_over
        return bool(is_in_request) or (kind.priority is not Priority.REQUEST and has_optimizer())

    def _take_step(self, kind: StepKind, is_outranked: bool, earlier: int) -> bool:
        """Return whether it was a step of the session's, and not of an evaluation's."""
        session = self.session or self._start()
        if is_outranked:
            session.call_done()
            if self._calls.now - self._calls.usual == _EVALUATION_CALLS and self._calls.last < sys.maxsize:
                session.capture.mark("evaluation")
            if self.evaluations:
                self.evaluations.after_call(kind, self._calls.now)
            return False
        if self.kind and kind.priority < self.kind.priority:  # which came while this thread waited
            return False
        if kind.priority is _OPTIMIZER:
            if self.evaluations:
                self.evaluations.after_step(self._calls.now, session.repeats.count)
            if self.kind is kind:  # the calls before the first were steps themselves
                self._calls.end_step()
                self._calls.repeat = session.repeats.take
        if kind is not self.kind and kind != self.kind:
            self._change_kind(session, kind)
            for _ in range(min(earlier, session.plan.settings.warmup)):
                session.step_done()
        self._wants_steps = self._wants_steps and session.step_done()
        return True

    def _change_kind(self, session: "Session", kind: StepKind) -> None:
        self.kind, self._wants_steps = kind, True  # first, or each interruption would start the count again
        if self._hooks and kind.priority is Priority.BY_HAND:
            self._hooks.close()
        if self._requests and kind.priority >= _OPTIMIZER:
            self._requests.close()
        elif self._requests and kind.priority is _FORWARD:
            self._requests.meet_model(getattr(self._hooks, "leader", None))
        if self._marks and kind.priority >= _OPTIMIZER:
            self._marks.training_began()
        if (
            session.plan.role is Role.SCRIPT
            and session.plan.rank is None
            and (rank := _rank_in_group()) is not None
        ):
            session.change_plan(rank=rank)
        session.count_as(kind)


def _rank_in_group() -> int | None:
    """Return the rank of a process that no launcher has told, as where Lightning starts the others."""
    distributed = sys.modules["torch"].distributed
    is_one_of_many = (
        distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    )
    return int(distributed.get_rank()) if is_one_of_many else None
