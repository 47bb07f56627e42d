"""Tells the keys that are part of the program from those that are its data, which no report may show."""

import ast
import contextlib
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from memleak.agent.diagnosis.walk import file_of_module, namespace_of
from memleak.system.stacks import is_user_file

HIDDEN = "..."


def is_in_program(key: str, owner: object = None) -> bool:
    """Say whether the code spells it out: the user's, or a library's. `owner` is searched first."""
    if any(key in _words_of(_file_of(kind)) for kind in type(owner).__mro__[:-1]):
        return True
    files = {file_of_module(name) for name in list(sys.modules)}
    if any(key in _words_of(file) for file in files if is_user_file(file)):
        return True
    if any(key in _words_in(code) for code in _running_code()):  # such as a notebook's cell
        return True
    return key.isidentifier() and key in _library_words(len(sys.modules))


def _file_of(kind: type) -> str:
    return file_of_module(type.__dict__["__dict__"].__get__(kind).get("__module__"))


@functools.cache
def _words_of(file: str) -> frozenset[str]:
    """A module's own code is gone once it has run, so its source is read."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        source = Path(file).read_bytes() if file.endswith(".py") else b""
        parts = (part for node in ast.walk(ast.parse(source)) for _, part in ast.iter_fields(node))
        return frozenset(part for part in parts if type(part) is str)
    return frozenset()


def _running_code() -> Iterator[types.CodeType]:
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if is_user_file(frame.f_code.co_filename) or frame.f_code.co_name == "<module>":
            yield frame.f_code
        frame = frame.f_back


def _words_in(constant: Any) -> Iterator[str]:
    if type(constant) is str:
        yield constant
    elif type(constant) is types.CodeType:
        yield from constant.co_names
        yield from _words_in(constant.co_consts)
    elif type(constant) in (tuple, frozenset):
        for item in constant:
            yield from _words_in(item)


@functools.lru_cache(maxsize=1)
def _library_words(modules: int) -> frozenset[str]:
    """Return the words in the functions and methods of all modules. Their number tells when that is stale."""
    members = (
        member for module in list(sys.modules.values()) for member in list(namespace_of(module).values())
    )
    unique = {id(member): member for member in members if issubclass(type(member), type | types.FunctionType)}
    return frozenset(word for code in _code_of(unique.values()) for word in _words_in(code))


def _code_of(members: Iterable[Any]) -> Iterator[types.CodeType]:
    for member in members:
        if issubclass(type(member), type):
            methods = list(type.__dict__["__dict__"].__get__(member).values())
            yield from _code_of(one for one in methods if type(one) is types.FunctionType)
            continue
        for _ in range(4):  # decorators, such as an optimizer's step has
            if type(member) is types.FunctionType:
                yield member.__code__
                member = getattr(member, "__wrapped__", None)
