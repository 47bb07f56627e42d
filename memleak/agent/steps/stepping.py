"""Steps a workload under a session, in whichever process it lives."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from memleak.agent.session import Session

_ENDED = object()


class NotAStep(TypeError):
    """What was given as a step turns out to be a workload."""


def run_steps(session: Session, workload: Callable[[], Any] | Iterator[Any]) -> None:
    """Run a step callable or a generator for as long as the session wants. Its exceptions pass through."""
    steps = workload if isinstance(workload, Iterator) else None
    if session.is_closed:  # as it is in a child that the workload has forked
        return None
    session.begin(workload, may_end=steps is not None)
    while True:
        if steps is None:
            _require_step_result(workload())  # type: ignore[operator]
        has_ended = steps is not None and next(steps, _ENDED) is _ENDED
        if session.is_closed:
            return None
        if has_ended or not session.step_done():
            return session.finish()


def _require_step_result(value: object) -> None:
    if value is None:
        return
    if inspect.iscoroutine(value):
        value.close()
        raise NotAStep("The step is an async function, so its body never ran. Wrap it in asyncio.run().")
    if inspect.isgenerator(value) or inspect.isfunction(value) or inspect.ismethod(value):
        problem = f"The step returned a {type(value).__name__}, so it is a workload and its steps never ran."
        raise NotAStep(f"{problem} Pass what calling it returns.")
