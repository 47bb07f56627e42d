"""A running frame: where it is in its source, and its variables."""

import ast
import builtins
import ctypes
import functools
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple, TypeGuard

from memleak.system.stacks import is_user_file

LOOPS = (ast.For, ast.AsyncFor, ast.While)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_ONLY_ON_ERRORS = (ast.ExceptHandler, ast.Raise, ast.Assert)


class Place(NamedTuple):
    """A statement, as one in a block of another."""

    parent: ast.AST
    block: list[ast.stmt]
    position: int

    @property
    def is_in_loop(self) -> bool:
        return isinstance(self.parent, LOOPS) and self.block is self.parent.body


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield those of a stack, innermost first."""
    while frame:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def change_locals(frame: FrameType, /, **values: object) -> None:
    """Set any variables of a frame of this thread, and drop the copy of them that Python keeps before 3.13.

    That copy would keep a step's tensors alive. Tracing fills it again, unless it has been written back.
    """
    variables = frame.f_locals
    variables.update(values)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        if sys.getrefcount(variables) <= 3:  # or the program has it, from locals()
            variables.clear()


@functools.cache
def tree_of(file: str) -> ast.Module:
    """It is empty where the file no longer has the code."""
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.parse("")


def places_of(frame: FrameType) -> list[Place]:
    """Return the statement that a frame runs, and then those around it, within its function."""
    return _places_at(frame.f_code.co_filename, frame.f_lineno or 0)


def _places_at(file: str, line: int) -> list[Place]:
    places, node = list[Place](), tree_of(file)
    while place := _place_in(node, line):
        places = [place, *([] if isinstance(node, FUNCTIONS) else places)]
        node = place.block[place.position]  # type: ignore[assignment]
    return places


def lines_of_loop(file: str, line: int) -> range | None:
    """Return those of the outermost loop around a line, within its function."""
    loops = (place.parent for place in reversed(_places_at(file, line)) if place.is_in_loop)
    return next((range(one.lineno, one.end_lineno + 1) for one in loops), None)  # type: ignore[attr-defined]


def is_endless(loop: ast.AST) -> bool:
    if not (isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant)):
        return False
    return not any(isinstance(node, ast.Break | ast.Return) for node in nodes_that_run(loop.body))


def nodes_that_run(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield what runs with these nodes, while all goes well."""
    for node in nodes:
        if not isinstance(node, (*_ONLY_ON_ERRORS, *FUNCTIONS, ast.Lambda, ast.ClassDef)):
            yield node
            yield from nodes_that_run(ast.iter_child_nodes(node))


def is_call_of_own(node: ast.AST) -> TypeGuard[ast.Call]:
    """Say whether it calls anything but a built-in, such as `print`."""
    return isinstance(node, ast.Call) and not hasattr(builtins, getattr(node.func, "id", ""))


def _place_in(parent: ast.AST, line: int) -> Place | None:
    clauses = [parent, *getattr(parent, "handlers", ()), *getattr(parent, "cases", ())]
    for block in (getattr(one, name, []) for one in clauses for name in ("body", "orelse", "finalbody")):
        for position, statement in enumerate(block):
            if statement.lineno <= line <= statement.end_lineno:
                return Place(parent, block, position)
    return None
