"""Describes the exception that ended a workload. Nothing here imports torch."""

import re
import sys
import time
import traceback
from types import FrameType

from memleak.capture.records import Failure
from memleak.system.stacks import is_harness_file, waits_for_other_ranks


def failure_of(error: BaseException) -> Failure:
    is_cpu_refusal = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    kinds = (MemoryError, getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError))
    last = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1:]
    return Failure(
        _describe(error),
        _user_traceback(error),
        time.time(),
        is_out_of_memory=is_cpu_refusal or isinstance(error, kinds),
        is_in_collective=any(waits_for_other_ranks(frame.f_code.co_filename) for frame in last),
        lacks_gpu=any(map(_finds_no_gpu, last)),
        is_exit=isinstance(error, SystemExit),
    )


def _finds_no_gpu(frame: FrameType) -> bool:
    is_starting_cuda = (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("torch.cuda", "_lazy_init")
    return is_starting_cuda and not frame.f_globals["device_count"]()


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"called sys.exit({error.code!r})"
    if isinstance(error, KeyboardInterrupt):
        return "was interrupted"
    summary = "".join(traceback.format_exception_only(error)).strip().splitlines()
    headline = next((line for line in summary if not line.startswith(" ")), type(error).__name__)
    headline = re.sub(r"\. GPU \d+ has a total capac.*", "", headline)  # the finding says the rest
    return f"raised {headline[:500]}"


def _user_traceback(error: BaseException) -> str:
    """Return the traceback without memleak's frames and those of the import machinery."""
    entry = error.__traceback__
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        if not (is_harness_file(file) or "importlib" in file or "runpy" in file):
            break
        entry = entry.tb_next
    return "".join(traceback.format_exception(type(error), error, entry or error.__traceback__)).rstrip()


def unhandled_error() -> BaseException | None:
    """Return the exception that has ended the main thread. pytest and IPython leave theirs there too."""
    error = getattr(sys, "last_value", None)
    outermost = error.__traceback__ if isinstance(error, BaseException) else None
    return error if outermost and outermost.tb_frame.f_back is None else None
