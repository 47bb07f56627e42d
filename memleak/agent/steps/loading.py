"""Imports the user's code and calls a workload. It runs only in a worker process."""

import importlib
import importlib.util
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from memleak.system.errors import UsageError, suggest
from memleak.system.stacks import claim_as_user_code
from memleak.targets import Source
from memleak.workload import MARK, Mark


def import_source(source: Source) -> ModuleType:
    sys.argv[:] = [source.path or source.label]  # a workload that parses them gets its defaults
    sys.path.insert(0, os.getcwd())
    module = _import_file(Path(source.path)) if source.path else _import_module(source.module or "")
    claim_as_user_code(module.__file__ or "")
    return module


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            parent = error.name.rpartition(".")[0]
            folders = getattr(sys.modules.get(parent), "__path__", [])
            siblings = [f"{parent}.{found.name}" for found in pkgutil.iter_modules(folders)]
            advice = suggest(name, siblings)
            raise UsageError(f"Unknown target {name!r}: there is no such module. {advice}") from None
        raise


def _import_file(path: Path) -> ModuleType:
    """Import it under its real name, so that its siblings, relative imports and pickling all work."""
    parts, root = [path.stem], path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        parts, root = [root.name, *parts], root.parent
    sys.path[:0] = dict.fromkeys([str(root), str(path.parent)])
    name = ".".join(parts)
    if len(parts) > 1 and parts[0] not in sys.modules and "." not in path.stem:
        return importlib.import_module(name.removesuffix(".__init__"))
    name = path.stem.replace(".", "_")
    if name in sys.modules:  # a file called random.py must not replace the real one
        name = f"{name}_workload"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def select(module: ModuleType, source: Source) -> dict[str, Mark]:
    """Return the workloads that the source stands for, by name."""
    functions = {name: value for name, value in vars(module).items() if inspect.isfunction(value)}
    own = {name: value for name, value in functions.items() if value.__module__ == module.__name__}
    if source.function is not None:
        function = vars(module).get(source.function)
        if not callable(function):
            advice = suggest(source.function, (name for name in own if not name.startswith("_")))
            raise UsageError(f"{source.label} has no function {source.function!r}. {advice}")
        return {source.function: getattr(function, MARK, Mark())}
    marked = {name: getattr(function, MARK) for name, function in own.items() if hasattr(function, MARK)}
    if not marked and not source.is_optional:
        choices = ", ".join(f"{source.label}:{name}" for name in own if not name.startswith("_"))
        advice = f"Name one of: {choices}." if choices else "To measure a plain script, use `memleak watch`."
        raise UsageError(f"{source.label} has no function marked with @memleak.scenario. {advice}")
    return marked


def unmet_requirement(requirements: list[str]) -> str | None:
    """Say what is missing, and how to install it."""
    for text in requirements:
        try:
            wanted = Requirement(text)
            found = metadata.version(wanted.name)
            if wanted.specifier.contains(found, prereleases=True):
                continue
            state = f"{wanted.name} {found} is installed"
        except InvalidRequirement:
            raise UsageError(f"{text!r} in requires is not a pip requirement.") from None
        except metadata.PackageNotFoundError:
            state = "it is not installed"
        quoted = " ".join(f"'{requirement}'" for requirement in requirements)
        return f"It needs {text}, and {state}. Install it with: pip install {quoted}"
    return None


def arguments_for(
    function: Callable[..., Any], name: str, offered: dict[str, Any], varied: Mapping[str, object]
) -> dict[str, Any]:
    """Return those of the `offered` arguments that it takes, and the `varied` ones, which it must take."""
    arguments, parameters = dict[str, Any](varied), inspect.signature(function).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    for key in varied:
        if key in offered:
            raise UsageError(f"{key!r} cannot be varied, because memleak gives it to a workload itself.")
        if key not in parameters and not takes_any:
            advice = suggest(key, parameters.keys() - offered.keys()) or f"Add {key} to its parameters."
            raise UsageError(f"{name} has no parameter {key!r} to vary. {advice}")
    for key, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if key in offered:
            arguments[key] = offered[key]
        elif parameter.default is parameter.empty and not is_variadic and key not in varied:
            given = ", ".join([*varied, "device and tmp_path"])
            raise UsageError(f"{name} takes {key!r}, but a workload is given only {given}.")
    return arguments


def require_steps(workload: object, name: str) -> Callable[[], Any] | Iterator[Any]:
    if callable(workload) or isinstance(workload, Iterator):
        return workload
    if inspect.iscoroutine(workload):
        workload.close()
    problem = f"{name} neither yields nor returns a step callable (it returned {type(workload).__name__})."
    raise UsageError(f"{problem} Add `yield` at the end of each step.")
