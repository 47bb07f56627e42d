"""Steps a workload under a session, in whichever process it lives."""

import dataclasses
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from memleak.model.results import Result
from memleak.model.stacks import is_harness_file
from memleak.runner.session import Session, is_out_of_memory

_ENDED = object()


class NotAStep(TypeError):
    """What was given as a step turns out to be a workload."""


def drive(
    session: Session,
    workload: Callable[[], Any] | Iterator[Any],
    after_step: Callable[[], None] = lambda: None,
) -> Result:
    """Run a step callable or a generator for as long as the session wants. Its exceptions pass through."""
    is_iterator = isinstance(workload, Iterator)
    session.begin(workload, may_end=is_iterator)
    while True:
        if isinstance(workload, Iterator):
            if next(workload, _ENDED) is _ENDED:
                return session.finish("the workload ended")
        else:
            _require_step_result(workload())
        wants_more = session.step_done()
        after_step()
        if not wants_more:
            return session.finish()


def _require_step_result(value: object) -> None:
    if value is None:
        return
    if inspect.iscoroutine(value):
        value.close()
        raise NotAStep("The step is an async function, so its body never ran. Wrap it in asyncio.run().")
    if inspect.isgenerator(value) or inspect.isfunction(value) or inspect.ismethod(value):
        raise NotAStep(
            f"The step returned a {type(value).__name__}, so it is a workload and its steps never ran. "
            "Pass what calling it returns."
        )


def describe_error(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"called sys.exit({error.code!r})"
    if isinstance(error, KeyboardInterrupt):
        return "was interrupted"
    summary = "".join(traceback.format_exception_only(error)).strip().splitlines()
    headline = next((line for line in summary if not line.startswith(" ")), type(error).__name__)
    return f"raised {headline[:500]}"


def user_traceback(error: BaseException) -> str:
    """Return the traceback without memleak's frames and those of the import machinery."""
    entry = error.__traceback__
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        if not (is_harness_file(file) or "importlib" in file or "runpy" in file):
            break
        entry = entry.tb_next
    return "".join(traceback.format_exception(type(error), error, entry or error.__traceback__)).rstrip()


def result_after_error(session: Session, error: BaseException, who: str = "The workload") -> Result:
    """Keep the samples so far. Only running out of memory leaves findings standing as the verdict."""
    was_measuring = session.is_measuring
    when = f"in step {session.sampler.step + 1}" if session.sampler.step >= 0 else "during set-up or warm-up"
    result = session.finish(error=error)
    if not was_measuring:
        note = f"{who} {describe_error(error)} in the extra steps of the diagnosis."
        return dataclasses.replace(result, notes=[*result.notes, note])
    reason = f"{who} {describe_error(error)} ({when})."
    is_explained = is_out_of_memory(error) and result.verdict == "fail"
    notes = [] if is_explained else [f"Until then: {finding.message}" for finding in result.findings]
    return dataclasses.replace(
        result,
        verdict="fail" if is_explained else "error",
        ok=False,
        findings=result.findings if is_explained else [],
        notes=result.notes + notes,
        reason=reason,
        traceback=user_traceback(error),
    )
