"""Call stacks, and which of their frames are the user's own."""

import functools
import os
import re
import signal
import sysconfig
import traceback
from types import FrameType
from typing import NamedTuple

Frame = tuple[str, int, str]  # file, line, function
Stack = tuple[Frame, ...]  # innermost first

BACKWARD = "<backward pass>"  # stands for the frames that the autograd thread does not have

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# All measuring is called from these, and none of the workload.
_MEASURING = (f"{_PACKAGE}/agent/session.py", f"{_PACKAGE}/agent/steps/calls.py")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# Snapshots come from other machines and systems, so installed code is told by the shape of its path.
_INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]|/lib/python\d\.\d+t?/|\\Lib\\")
# Inductor's modules lie in a cache folder, each named by a hash.
_GENERATED = re.compile(r"/[a-z2-7]{2}/c[a-z2-7]{51}\.py$")
_COLLECTIVES = re.compile(r"torch/(distributed|autograd|nn/parallel)/")
_LAUNCHERS = ("memleak", "pytest", "py.test", "torchrun")
claimed_files: set[str] = set()


class Block(NamedTuple):
    address: int
    size: int
    stack: Stack


def claim_as_user_code(file: str) -> None:
    """Count a workload's file as the user's, even where it is installed."""
    claimed_files.add(file)
    is_user_file.cache_clear()


@functools.lru_cache(maxsize=4096)
def is_harness_file(file: str) -> bool:
    """Say whether a file is memleak's own. The kernels and scenarios are measured like anyone's code."""
    folder = file.removeprefix(_PACKAGE + os.sep).partition(os.sep)[0]
    return file.startswith(_PACKAGE + os.sep) and folder not in ("kernels", "scenarios")


@functools.lru_cache(maxsize=4096)
def is_user_file(file: str) -> bool:
    if file in claimed_files or file.startswith(_PACKAGE + os.sep):
        return not is_harness_file(file)
    if file[:1] in ("", "<"):
        return file.startswith(("<stdin", "<ipython", "<python-input", "<doctest"))
    if is_generated(file):
        return False
    is_launcher = os.path.basename(file) in _LAUNCHERS
    return not (is_launcher or file.startswith(_STANDARD_LIBRARY) or _INSTALLED.search(file))


def is_third_party_file(file: str) -> bool:
    return "-packages/" in file and not is_harness_file(file)


def is_own_work(stack: Stack) -> bool:
    """Say whether memleak itself runs there, or a library on its behalf."""
    return is_harness_file(stack[0][0]) or any(file in _MEASURING for file, _, _ in stack)


def raise_if_from_signal_handler(error: BaseException) -> None:
    """Give the program its own exception, from a handler that Python happened to run amid memleak's work."""
    if _is_from_signal_handler(error):
        raise error
    # A library of memleak's may have wrapped it.
    inner = getattr(error, "exceptions", None) or [error.__context__] * error.__suppress_context__
    for one in filter(None, inner):
        raise_if_from_signal_handler(one)


def _is_from_signal_handler(error: BaseException) -> bool:
    handlers = (getattr(one, "func", one) for one in map(signal.getsignal, signal.valid_signals()))
    codes = {
        getattr(one, "__code__", None) for handler in handlers for one in (handler, type(handler).__call__)
    }
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    # A handler may have taken itself off, but Python still gives it the frame that it interrupted.
    return any(frame.f_code in codes or _was_given_its_caller(frame) for frame in frames)


def _was_given_its_caller(frame: FrameType) -> bool:
    if not is_user_file(frame.f_code.co_filename) or frame.f_back is None:
        return False
    values = [item for one in frame.f_locals.values() for item in (one if type(one) is tuple else [one])]
    return any(value is frame.f_back for value in values)


def is_generated(file: str) -> bool:
    return bool(_GENERATED.search(file))


def waits_for_other_ranks(innermost_file: str) -> bool:
    return bool(_COLLECTIVES.search(innermost_file))


def without_harness(stack: Stack) -> list[Frame]:
    return [frame for frame in stack if not is_harness_file(frame[0])]


def stack_of(frame: FrameType | None) -> Stack:
    frames = []
    while frame is not None:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return tuple(frames)


def stack_of_error(error: BaseException) -> Stack:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return tuple((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)
