"""Tells a read of an unknown value that decided something from one that is only logged or kept."""

import ast
import functools
import itertools
import linecache
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

from memleak.emulator.notes import Omission, add_note, current_line
from memleak.emulator.uses import Fate, Use, Value, fate_of, fate_on_line

# The forms in which the driver tells of a read. Two more need no following: "shape", which an operator took
# from the value, and "bytes", which native code copied.
_VALUES = {
    "flags": Value(is_mask=True),
    "floats": Value(),
    "integers": Value(is_integer=True),
    "integer": Value(is_integer=True),  # one alone, which torch may have read in order to use it as a size
}
_PRINTING = os.path.join("torch", "_tensor_str.py")
_INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


def note_unknown_read(form: str) -> str:
    """Record the read that this thread is making. The driver calls this."""
    add_note(_judge(form, sys._getframe().f_back), current_line())
    return ""


def _judge(form: str, frame: FrameType | None) -> Omission:
    frames = list(_callers(frame))
    if any(frame.f_code.co_filename.endswith(_PRINTING) for frame in frames):
        return Omission.QUIET_READ  # torch masks and compares a tensor's values to choose their format
    if form == "shape":
        return Omission.UNKNOWN_SHAPE
    use = _use_of(form, frames) if form in _VALUES else None
    if use is None:  # with no source to go by, only floats are taken for figures to log
        use = Use.NONE if form == "floats" else Use.BRANCH
    if use == Use.SHAPE:
        return Omission.UNKNOWN_SHAPE
    # A flag is made to decide something, even if that happens out of sight.
    decides = use == Use.BRANCH or (form == "flags" and use != Use.CHECK)
    return Omission.UNKNOWN_READ if decides else Omission.QUIET_READ


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _use_of(form: str, frames: list[FrameType]) -> Use | None:
    """Follow the value up through the functions that return it."""
    uses, value, may_be_index = [], _VALUES[form], form == "integer"
    for at, frame in enumerate(frames):
        if at and frames[at - 1].f_code.co_name in _INLINE:
            continue  # a comprehension has a frame of its own, but was followed as part of its function
        code = frame.f_code
        fate = _fate_at(code.co_filename, code, frame.f_lasti, frame.f_lineno, value, may_be_index)
        if fate is None:
            break
        uses.append(fate.use)
        if fate.returned is None:
            break
        value, may_be_index = fate.returned, False
    return max(uses, default=None)


@functools.lru_cache(maxsize=1024)
def _fate_at(
    file: str, code: CodeType, offset: int, line: int, value: Value, may_be_index: bool
) -> Fate | None:
    """The file is an argument because equal code in two files compares equal."""
    tree = _parse(file)
    if tree is None:
        return None
    if sys.version_info >= (3, 11):
        first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
        if first and last and start is not None and end is not None:
            return fate_of(tree, (first, start), (last, end), value, may_be_index=may_be_index)
    return fate_on_line(tree, line, value, may_be_index=may_be_index)


@functools.lru_cache(maxsize=2)  # a library's tree takes megabytes
def _parse(file: str) -> ast.Module | None:
    source = "".join(linecache.getlines(file))
    try:
        return ast.parse(source) if source else None
    except (SyntaxError, ValueError):
        return None
