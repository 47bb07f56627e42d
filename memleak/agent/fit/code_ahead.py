"""Finds the calls in the user's code that can still come and have not run yet."""

import ast
import inspect
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from memleak.agent.source import (
    FUNCTIONS,
    LOOPS,
    change_locals,
    is_call_of_own,
    is_endless,
    nodes_that_run,
    places_of,
    tree_of,
    user_frames,
)
from memleak.system.stacks import is_user_file

# What a call leads to, by its name or by those in the user's function that it calls.
_VALIDATION = re.compile(r"(^|_)(eval|val(id|_|$)|test|predict|generate|infer|no_grad)")
_SAVE = re.compile(r"(^|_)(save|state_dict)")
_UNFREEZING = re.compile(r"^requires_grad|unfreeze")
_TRAINING = re.compile(r"^(backward|fit|train)$")
_RESUMES = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_Line = tuple[str, int]


class Call(NamedTuple):
    file: str
    line: int
    name: str


class CodeAhead:
    """Traces the user's lines from the first step on."""

    def __init__(self) -> None:
        self._ran: set[_Line] = set()
        self._called: set[str] = set()  # the names of all functions that were
        self._entered: Counter[_Line] = Counter()  # functions, by their first lines
        self._moves: Counter[_Line] = Counter()  # from one line to another, in each of them
        self._stay: tuple[_Line, int] | None = None  # the user's line at the last step, and the moves so far
        self._returned: set[_Line] = set()  # lines that have taken steps and come to an end

    def pause(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)

    def resume(self, workload: object) -> None:
        if sys.gettrace() is None:  # or a diagnosis is tracing for a while
            for frame in _frames(workload):
                change_locals(frame)  # which a diagnosis may have read
                frame.f_trace = self._on_line
                self._ran.add((frame.f_code.co_filename, frame.f_lineno))
            sys.settrace(self._on_call)

    def after_step(self) -> None:
        frame = next(user_frames(sys._getframe()), None)
        stay = frame and ((frame.f_code.co_filename, frame.f_lineno), self._moves[_function_of(frame)])
        if self._stay and stay != self._stay:
            self._returned.add(self._stay[0])
        self._stay = stay

    @property
    def is_in_library_loop(self) -> bool:
        """Whether the steps are those of one call, such as of a pipeline, whose end has never been seen."""
        return self._stay is not None and self._stay[0] not in self._returned

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        self._called.add(frame.f_code.co_name)
        if not is_user_file(frame.f_code.co_filename):
            return None
        self._entered[_function_of(frame)] += not frame.f_code.co_flags & _RESUMES
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        self._ran.add((frame.f_code.co_filename, frame.f_lineno))
        self._moves[_function_of(frame)] += 1
        return self._on_line

    def calls(self, workload: object) -> list[Call]:
        """Return those in the running functions, and in any that is called again and again."""
        blocks = [
            (file, _function_at(file, line)) for (file, line), count in self._entered.items() if count > 1
        ]
        calls = set[Call]()
        for frame in _frames(workload):
            file, (statements, may_return) = frame.f_code.co_filename, _ahead_of(frame)
            blocks.append((file, statements))
            # An outer loop that has never gone round may do so with other sizes.
            loops = (place.parent for place in places_of(frame) if place.is_in_loop)
            lines = (loop.lineno for loop in loops if isinstance(loop, ast.For))
            calls |= {Call(file, line, "") for line in lines if (file, line) not in self._ran}
            if not may_return:
                break
        return sorted(calls | {call for file, block in blocks for call in self._not_run(file, block)})

    def _not_run(self, file: str, statements: Iterable[ast.AST]) -> Iterator[Call]:
        nodes = list(nodes_that_run(statements))
        # That the line of `if due: save()` has run says nothing of the call.
        conditional = {inner for node in nodes for inner in nodes_that_run(_beside_condition(node))}
        for node in nodes:
            if is_call_of_own(node):
                name = _name_of(node)
            elif (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and _UNFREEZING.search(node.attr)
            ):
                name = node.attr
            else:
                continue
            has_run = any(
                (file, line) in self._ran for line in range(node.lineno, (node.end_lineno or 0) + 1)
            )
            if not has_run or (node in conditional and name not in self._called):
                yield Call(file, node.lineno, name)

    def unseen(self, workload: object, *, trains: bool) -> list[str]:
        """Describe the first call of each kind that is known to take memory."""
        kinds = {"validation": _VALIDATION, "save": _SAVE, "unfreezing": _UNFREEZING} | (
            {} if trains else {"training": _TRAINING}
        )
        modules = [getattr(one, "__dict__", {}).get("__file__") for one in list(sys.modules.values())]
        files = {
            file for file in modules if isinstance(file, str) and file.endswith(".py") and is_user_file(file)
        }
        functions = [
            node for file in files for node in ast.walk(tree_of(file)) if isinstance(node, FUNCTIONS)
        ]
        found: dict[str, str] = {}
        for call in self.calls(workload):
            names = _reached_from(call.name, functions)
            for kind in (kind for kind, pattern in kinds.items() if any(map(pattern.search, names))):
                found.setdefault(
                    kind, f"the {kind} at {call.file.removeprefix(os.getcwd() + os.sep)}:{call.line}"
                )
        return list(found.values())


def _function_of(frame: FrameType) -> _Line:
    return frame.f_code.co_filename, frame.f_code.co_firstlineno


def _frames(workload: object) -> list[FrameType]:
    """Return the user's frames, innermost first. Those of a generator are on no stack between its steps."""
    waiting: list[FrameType] = []
    while frame := getattr(workload, "gi_frame", None):
        waiting.insert(0, frame)
        workload = workload.gi_yieldfrom  # type: ignore[attr-defined]
    running = list(user_frames(sys._getframe()))
    return running or [frame for frame in waiting if is_user_file(frame.f_code.co_filename)]


def _function_at(file: str, line: int) -> list[ast.stmt]:
    functions = (node for node in ast.walk(tree_of(file)) if isinstance(node, FUNCTIONS))
    starts = {min([one.lineno, *(mark.lineno for mark in one.decorator_list)]): one for one in functions}
    return starts[line].body if line in starts else []


def _ahead_of(frame: FrameType) -> tuple[list[ast.stmt], bool]:
    """Return the statements that the frame can yet reach, and whether it can return."""
    ahead: list[ast.stmt] = []
    for place in places_of(frame):
        ahead += place.block if place.is_in_loop else place.block[place.position + 1 :]
        if place.is_in_loop and is_endless(place.parent):
            return ahead, False
        if isinstance(place.parent, (*LOOPS, ast.Try)) and place.block is place.parent.body:
            ahead += [*place.parent.orelse, *getattr(place.parent, "finalbody", ())]
    return ahead, True


def _beside_condition(node: ast.AST) -> list[ast.AST]:
    """Return what runs only if a condition on the same line holds."""
    if isinstance(node, ast.If):
        return [one for one in node.body if one.lineno == node.test.end_lineno]
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    return [*node.values[1:]] if isinstance(node, ast.BoolOp) else []


def _name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _reached_from(name: str, functions: list[ast.FunctionDef | ast.AsyncFunctionDef]) -> set[str]:
    names, pending = set[str](), {name}
    while pending:
        names |= pending
        nodes = (nodes_that_run([*one.decorator_list, *one.body]) for one in functions if one.name in pending)
        pending = {_name_of(node) for body in nodes for node in body if isinstance(node, ast.Call)} - names
    return names
