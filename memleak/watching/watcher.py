"""Keeps a session on a running script."""

import dataclasses
import os
import threading
import time
from pathlib import Path

from memleak.devices import registry
from memleak.model.results import Result
from memleak.runner.driving import result_after_error
from memleak.runner.session import Plan, Session
from memleak.settings import Settings
from memleak.watching.steps import BY_HAND, CHOSEN, FORWARD, ClassCalls, StepFinder, StepKind, has_optimizer


class StopScript(BaseException):
    """Ends the script once `--steps` have been measured."""


class Watcher:
    """Create it right after torch is imported."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        *,
        step_on: str | None,
        class_name: str | None,
        checkpoints: Path | None,
        snapshot: Path | None,
        has_peers: bool,
    ) -> None:
        device = "cpu"  # under `auto`, asking for a GPU now would fix CUDA_VISIBLE_DEVICES too early
        if settings.device != "auto":
            device = registry.resolve(settings.device)
        if device == "sim":
            from memleak.devices import sim

            sim.register()
        self._plan = Plan(
            name,
            settings,
            device,
            folder=checkpoints,
            is_watching=True,
            owns_process=True,
            may_overrun=not has_peers,
            snapshot=snapshot,
            on_pause=self._note_pause,
        )
        self.session = Session(self._plan)
        self.session.begin(None)
        self.last_progress: float | None = time.monotonic()  # None while memleak itself is at work
        self._kind: StepKind | None = None
        self._step_on = step_on
        self._result: Result | None = None
        self._lock = threading.Lock()
        self._hooks: ClassCalls | StepFinder | None = None
        if class_name:
            self._hooks = ClassCalls(class_name, self.count_chosen)
        elif not step_on:
            self._hooks = StepFinder(self._count)
        # A DataLoader's forked workers must not go on sampling. They inherit the lock as held.
        os.register_at_fork(after_in_child=lambda: self._lock.acquire(blocking=False))

    def _note_pause(self, is_paused: bool) -> None:
        self.last_progress = None if is_paused else time.monotonic()

    def count_by_hand(self) -> None:
        if not self._step_on:
            self._count(StepKind(BY_HAND, "calls of memleak.step()"))

    def count_chosen(self) -> None:
        self._count(StepKind(CHOSEN, f"calls of {self._step_on}"))

    def _count(self, kind: StepKind) -> None:
        if (self._kind and kind.priority < self._kind.priority) or not self._lock.acquire(blocking=False):
            return
        try:
            if kind != self._kind:
                self._start_counting(kind)
            if self._result is None and not self.session.step_done():
                self._result = self._labelled(self.session.finish())
            self.last_progress = time.monotonic()
        finally:
            self._lock.release()
        # Forward passes ahead of an optimizer's first step are validation or accumulation.
        if self._result is not None and not (kind.priority == FORWARD and has_optimizer()):
            raise StopScript

    def _start_counting(self, kind: StepKind) -> None:
        if self._kind is not None:
            earlier = self.session
            earlier.close()
            self.session, self._result = Session(self._plan), None
            self.session.sampler.continue_from(earlier.sampler)
            self.session.begin(None)
        if kind.priority == BY_HAND and self._hooks:
            self._hooks.close()
        self._kind = kind

    def finish(self, error: BaseException | None, cause: str) -> Result:
        """Return the result, once the script has ended. `error` is its failure, if it had one."""
        self._lock.acquire(timeout=60)  # and keep it, against threads that are still stepping
        if self._hooks:
            self._hooks.close()
        is_failure = error is not None and not isinstance(error, StopScript | KeyboardInterrupt)
        if error is not None and is_failure:
            result = self._labelled(result_after_error(self.session, error, "The script"))
        else:
            result = self._result or self._labelled(self.session.finish(cause, error=error))
        self.session.close()
        return result

    def _labelled(self, result: Result) -> Result:
        if self._kind is not None:
            return dataclasses.replace(
                result, counted=self._kind.label, notes=[*result.notes, f"Counted {self._kind.label}."]
            )
        if result.verdict != "inconclusive":
            return result
        if self._step_on:
            return dataclasses.replace(
                result, reason=f"{self._step_on} was never called, so no step was seen."
            )
        advice = "Name a function with --step-on, or call memleak.step() in the loop."
        return dataclasses.replace(result, reason=f"No optimizer step or forward call was seen. {advice}")
