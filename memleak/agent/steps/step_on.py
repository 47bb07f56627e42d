"""`--step-on`: makes each call of a chosen function or module class a step."""

import ast
import contextlib
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from memleak.system.errors import UsageError, suggest
from memleak.workload import is_being_compiled

_Definition = ast.FunctionDef | ast.ClassDef
on_return: list[Callable[[], None]] = []
awaited: list[tuple[str, str]] = []  # a module, and a name in it


def counted(function: Callable[..., Any]) -> Callable[..., Any]:
    depth = 0

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if is_being_compiled():
            return function(*args, **kwargs)
        depth += 1
        try:
            value = function(*args, **kwargs)
        finally:
            depth -= 1
        for listener in () if depth else on_return:
            listener()
        return value

    return call


def instrument(name: str, tree: ast.Module, script_file: str) -> str | None:
    """Arrange for `name` to be counted. Return it if it can only be recognised as a module's class name."""
    place, _, inner = name.rpartition(":")
    if place in ("", "__main__") or Path(place).absolute() == Path(script_file):
        definitions = dict(_definitions(tree.body, ""))
        found = definitions.get(inner) or next((d for d in definitions.values() if d.name == inner), None)
        if isinstance(found, ast.ClassDef):
            methods = (node for node in found.body if isinstance(node, ast.FunctionDef))
            found = next((method for method in methods if method.name == "forward"), None)
            if found is None:
                return inner.rpartition(".")[2]
        if found is not None:
            _decorate(found)
            return None
        head = inner.partition(".")[0]
        imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and not node.level)
        homes = (node.module for node in imports if any(alias.name == head for alias in node.names))
        home = next(homes, None)
        if inner.isidentifier() and inner[0].isupper():
            return inner
        if home is None and "." not in inner:
            advice = suggest(inner, definitions)
            raise UsageError(f"--step-on: the script has no function {inner!r}. {advice}")
        name = f"{home}:{inner}" if home else inner
    elif place.endswith(".py"):
        name = f"{Path(place).stem}:{inner}"
    _patch(name)
    return None


def instrument_running(name: str) -> str | None:
    """As `instrument`, in a program that is already running. The function gets its wrapper once it exists."""
    place, _, inner = name.rpartition(":")
    if not place and inner.isidentifier() and inner[0].isupper():
        return inner
    script = Path(getattr(sys.modules["__main__"], "__file__", ""))
    is_own = place in ("", "__main__") or Path(place).absolute() == script.absolute()
    awaited[:] = [("__main__" if is_own else Path(place).stem if place.endswith(".py") else place, inner)]
    return None


def patch_awaited() -> bool:
    """Wrap the function that `instrument_running` waits for, if it is there. Say whether it is not yet."""
    for module, inner in awaited:
        with contextlib.suppress(UsageError):
            if module in sys.modules:
                _patch(f"{module}:{inner}")
                awaited.clear()
    return bool(awaited)


def _definitions(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, _Definition]]:
    for node in body:
        if isinstance(node, _Definition):
            yield prefix + node.name, node
            yield from _definitions(node.body, f"{prefix}{node.name}.")
        else:
            statements = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt)]
            yield from _definitions(statements, prefix)


def _decorate(function: ast.FunctionDef) -> None:
    """The script's function does not exist until the script runs, so its syntax tree gets the decorator."""
    decorator = ast.parse(f"__import__({__name__!r}, fromlist=['counted']).counted", mode="eval").body
    for node in ast.walk(decorator):
        ast.copy_location(node, function)
    binders = [d for d in function.decorator_list if ast.unparse(d) in ("staticmethod", "classmethod")]
    function.decorator_list.insert(len(binders), decorator)


def _patch(name: str) -> None:
    cut = max(name.rfind("."), name.rfind(":"))
    try:
        owner, attribute = pkgutil.resolve_name(name[:cut]), name[cut + 1 :]
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"--step-on: cannot find {name!r}: {error}.") from None
    if not callable(getattr(owner, attribute, None)):
        advice = suggest(attribute, dir(owner))
        raise UsageError(f"--step-on: {name[:cut]} has no function {attribute!r}. {advice}")
    if inspect.isclass(target := getattr(owner, attribute)):
        if not hasattr(target, "forward"):
            raise UsageError(f"--step-on: the class {name!r} has no forward(). Name one of its methods.")
        owner, attribute = target, "forward"
    raw = inspect.getattr_static(owner, attribute)
    is_bound = isinstance(raw, staticmethod | classmethod)
    wrapped = type(raw)(counted(raw.__func__)) if is_bound else counted(getattr(owner, attribute))
    setattr(owner, attribute, wrapped)
