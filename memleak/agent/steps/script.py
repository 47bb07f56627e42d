"""Runs a script or module as `python` would. Nothing here imports torch."""

import ast
import builtins
import importlib.util
import os
import signal
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import NoReturn

from memleak.system.errors import UsageError, suggest
from memleak.system.stacks import claim_as_user_code, is_harness_file
from memleak.targets import refuse_notebook


@dataclass(frozen=True)
class Script:
    """A Python file to run as the main module, with its arguments."""

    label: str
    file: str
    argv: list[str]
    spec: ModuleSpec | None  # for -m

    def parse(self) -> ast.Module:
        try:
            return ast.parse(Path(self.file).read_bytes(), self.file)
        except (SyntaxError, ValueError) as problem:
            raise UsageError(f"{self.label} is not valid Python: {problem}.") from None

    def run(self, tree: ast.Module) -> None:
        # multiprocessing finds the script's classes under the second name, when a spawned child sends one.
        main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
        package = self.spec.parent if self.spec else None
        loader = self.spec.loader if self.spec else SourceFileLoader("__main__", self.file)
        vars(main).update(__file__=self.file, __spec__=self.spec, __package__=package, __loader__=loader)
        vars(main).update(__cached__=None, __builtins__=builtins)
        sys.argv[:] = self.argv
        exec(compile(tree, self.file, "exec", dont_inherit=True), vars(main))


def end_with(error: BaseException) -> NoReturn:
    """Do what Python does with an exception that leaves the main module. Its hook may well save the model."""
    if isinstance(error, SystemExit):
        raise error
    entry = error.__traceback__
    while entry and is_harness_file(entry.tb_frame.f_code.co_filename):
        entry = entry.tb_next
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error.with_traceback(entry), entry
    sys.excepthook(type(error), error, entry)
    sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)


def locate(target: str, arguments: Sequence[str], *, is_module: bool) -> Script:
    """Find the script, and put its folder first on the path."""
    if is_module:
        sys.path.insert(0, os.getcwd())
        try:
            spec = importlib.util.find_spec(target)
            if spec and spec.submodule_search_locations is not None:
                spec = importlib.util.find_spec(f"{target}.__main__")
        except (ImportError, ValueError) as error:
            raise UsageError(f"Cannot find the module {target!r}: {error}.") from None
        if spec is None or not (spec.origin or "").endswith(".py"):
            raise UsageError(f"There is no module {target!r} that can be run.")
        script = Script(target, spec.origin or "", [spec.origin or "", *arguments], spec)
    elif os.path.isfile(target):
        refuse_notebook(target)
        sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
        script = Script(target, os.path.abspath(target), [target, *arguments], None)
    else:
        neighbours = [str(file) for file in Path(target).parent.glob("*.py")]
        raise UsageError(f"There is no script {target!r}. {suggest(target, neighbours)}")
    claim_as_user_code(script.file)
    return script
