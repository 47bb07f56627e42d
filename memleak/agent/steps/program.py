"""Measures the program that this process runs, until that ends or has shown enough. It imports torch last."""

import atexit
import contextlib
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from memleak.agent.failures import failure_of
from memleak.agent.listener import Handlers, Listener
from memleak.agent.step_kinds import Priority, StepKind
from memleak.agent.steps import step_on
from memleak.agent.steps.children import inherited
from memleak.agent.steps.evaluation import Evaluations
from memleak.agent.steps.watcher import StopScript, Watcher
from memleak.capture.file import Capture
from memleak.capture.folder import Folder
from memleak.capture.orders import Action, Order
from memleak.capture.records import Child, Plan, Role, Status, Stop
from memleak.model.results import UNDECIDED, Result

if TYPE_CHECKING:
    from memleak.agent.session import Session

_STEP_SECONDS = 2  # for which an order to finish waits for the end of a step, where the program stands still
_IN_SET_UP = (
    "memleak: --steps has counted seconds, since no other step came. The script may still be setting up, "
    "so it continues. Ctrl-C or --max-time ends it with a report.\n"
)


class MeasuredProgram:
    """Call `start` once torch is imported, and `after_main` when the main thread has ended."""

    def __init__(
        self, capture: Capture, folder: Folder, class_name: str | None = None, *, may_raise: bool = False
    ) -> None:
        """One that `may_raise` is stopped by an exception, where that drops no request."""
        self.capture, self._folder, self._may_raise = capture, folder, may_raise
        self.watcher = watcher = Watcher(self._open_session, capture.plan, class_name)
        watcher.capture, watcher.on_enough = capture, self._on_enough
        watcher.evaluations = Evaluations(self._open_evaluation)
        self._pid, self._finishing, self._finished = os.getpid(), threading.Lock(), threading.Event()
        self._overdue_for: Stop | None = None
        self._has_raised = self._has_started = self._has_spoken = False
        self._hooks = inherited.enter_context(contextlib.ExitStack())
        for close in (watcher.unhook, watcher.evaluations.close, functools.partial(watcher.stop, 0)):
            self._hooks.callback(close)

    @property
    def is_finished(self) -> bool:
        return self._finished.is_set()

    @property
    def handlers(self) -> Handlers:
        return {
            Action.FINISH: self._finish_on_order,
            Action.RECORD_HOST: lambda _: self.watcher.start().shortages.on_host_nearly_full(),
            Action.ATTACH: lambda _: self._folder.path,
        }

    def start(self, *, had_torch: bool) -> None:
        if self._has_started or self.watcher.fault or os.getpid() != self._pid:
            return
        self._has_started, plan = True, self.capture.plan
        with self.watcher.guarded():
            from memleak.agent.probes import registry
            from memleak.agent.steps.seconds import Seconds

            registry.cpu_probe(may_have_tensors=had_torch)  # which spares a search of all objects
            if plan.counts_requests and not plan.is_attached:  # first, so that it is no part of any growth
                Listener(
                    self.handlers, step_on.patch_awaited if plan.step_on else Seconds(self.watcher).tick
                ).start()
            self.watcher.start()

    def _open_session(self) -> "Session":
        from memleak.agent.probes import registry
        from memleak.agent.session import Session

        device = self.capture.plan.settings.device
        # Under `auto`, asking for a GPU now would fix CUDA_VISIBLE_DEVICES too early.
        device = "cpu" if device == "auto" else registry.activate(device)
        return self._hooks.enter_context(Session(self.capture, device))

    def _open_evaluation(self, name: str, shared_depth: int) -> "Session":
        from memleak.agent.session import Session

        session = self.watcher.session
        assert session is not None
        session.interrupt_diagnosis()
        plan, now = session.plan, time.monotonic_ns()
        settings = replace(plan.settings, steps=None, limits={})
        status = Status(Result(plan.name, UNDECIDED), child=Child(name, "evaluation", now, shared_depth))
        own = Plan(plan.name, settings, plan.subject, Role.EVALUATION, rank=plan.rank)
        capture = self._folder.new_capture(own, status, f"child-{os.getpid()}-{now}.capture")
        evaluation = Session(capture, session.status.facts.device or "cpu")
        session.shortages.evaluation = evaluation.shortages
        evaluation.callback(setattr, session.shortages, "evaluation", None)
        return evaluation

    def _on_enough(self, kind: StepKind) -> None:
        if self._overdue_for is None and kind.priority is Priority.SECOND and self._may_be_setting_up():
            return
        if self._may_raise and not self._has_raised and _can_unwind(kind):
            self._has_raised = True  # if another step comes, the script has caught it
            raise StopScript
        self.finish(self._overdue_for or Stop.STEPS, runs_on=True)

    def _may_be_setting_up(self) -> bool:
        from memleak.agent.steps.seconds import may_be_setting_up

        if self.capture.plan.is_attached or not may_be_setting_up():
            return False
        with contextlib.suppress(OSError):
            os.write(2, b"" if self._has_spoken else _IN_SET_UP.encode())
        self._has_spoken = True
        return True

    def _finish_on_order(self, order: Order) -> None:
        self._overdue_for, self.watcher.is_overdue = order.stop, True
        if (session := self.watcher.session) and self.watcher.kind:
            session.repeats.cut()
            self._finished.wait(_STEP_SECONDS * (not session.status.progress.counts_seconds))
        if not self._has_raised:  # or the script is ending, perhaps with a save
            self.finish(order.stop, runs_on=True)

    def after_main(self, error: BaseException | None, *, is_last: bool = False) -> None:
        """Finish, unless the program goes on in other threads. Python waits for those before it exits."""
        stop = (isinstance(error, StopScript) and self._overdue_for) or self._stop_for(error)
        others = [
            one for one in threading.enumerate() if not one.daemon and one is not threading.main_thread()
        ]
        if stop is Stop.ENDED and others and not (is_last or isinstance(error, StopScript)):
            atexit.register(self.finish, stop)
        else:
            self.finish(stop, error, runs_on=bool(others) and isinstance(error, StopScript))

    def _stop_for(self, error: BaseException | None) -> Stop:
        if isinstance(error, SystemExit):
            is_terminated = error.code == 128 + signal.SIGTERM and self.capture.status.progress.serves
            return Stop.FAILED if error.code and not is_terminated else Stop.ENDED
        if error is None or isinstance(error, StopScript):
            return Stop.ENDED
        return Stop.INTERRUPTED if isinstance(error, KeyboardInterrupt) else Stop.FAILED

    def finish(self, stop: Stop, error: BaseException | None = None, *, runs_on: bool = False) -> None:
        """Complete the capture, once. A program that `runs_on` is left to its supervisor to stop."""
        if os.getpid() != self._pid:  # a child that the program forked
            return
        capture, watcher = self.capture, self.watcher
        with self._finishing:
            if self.is_finished:
                return
            with watcher.guarded():
                watcher.stop(60)
                if error and stop is Stop.FAILED:
                    capture.status.failure = failure_of(error)
                if watcher.session and not watcher.fault:
                    if watcher.evaluations:
                        watcher.evaluations.finish(stop, error)
                    watcher.session.finish(stop, error)
            capture.status.progress.runs_on = runs_on = runs_on and not capture.plan.is_attached
            with watcher.guarded():
                # The hooks of one that runs on show whether it still takes steps.
                (watcher.session.close if runs_on and watcher.session else self._hooks.close)()
            # A hook of the program's own may well save the model. torch's only adds the rank.
            if runs_on and getattr(sys.excepthook, "__module__", "").partition(".")[0] in ("sys", "torch"):
                sys.excepthook = functools.partial(_unless_interrupted, sys.excepthook)
            with watcher.guarded():
                capture.finish()
            self._finished.set()


def _can_unwind(kind: StepKind) -> bool:
    """Say whether an exception here would end the program, and not a thread, a task or a request."""
    asyncio = sys.modules.get("asyncio")
    is_in_task = asyncio is not None and asyncio._get_running_loop() is not None
    is_main = threading.get_ident() == threading.main_thread().ident
    return is_main and not is_in_task and kind.priority is not Priority.REQUEST


def _unless_interrupted(hook: Callable[..., None], kind: type[BaseException], *rest: Any) -> None:
    """The Ctrl-C that comes is memleak's, so its traceback would tell the user nothing."""
    if not (issubclass(kind, KeyboardInterrupt) or kind.__name__ == "SignalException"):  # torchrun's
        hook(kind, *rest)
