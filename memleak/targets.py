"""Reads a TARGET from the command line. Nothing here imports torch or the user's code."""

import ast
import importlib.util
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from memleak.system.errors import UsageError, suggest
from memleak.workload import Mark

_SCENARIOS = "memleak.scenarios"
# Further settings by kind of device, since only the worker finds out what `auto` means.
ByDevice = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Source:
    """One file or module that may hold workloads."""

    label: str  # what results are named after
    module: str | None = None
    path: str | None = None
    function: str | None = None
    is_optional: bool = False  # one of a folder's files, which need not hold any


@dataclass(frozen=True)
class Job:
    """What a worker process is to import and call. Without a `function`, it lists what the source selects."""

    scratch: Path
    source: Source
    function: str | None = None
    mark: Mark = field(default_factory=Mark)
    by_device: ByDevice = field(default_factory=dict)
    varied: Mapping[str, object] = field(default_factory=dict)  # the arguments that `fit` is trying


def built_ins() -> dict[str, Path]:
    """Return the file of each built-in scenario by name."""
    spec = importlib.util.find_spec(_SCENARIOS)
    root = Path(spec.origin).parent if spec and spec.origin else Path(__file__).parents[1] / "scenarios"
    files = sorted(root.rglob("[!_]*.py"), key=lambda path: (len(path.parts), path))
    return {path.relative_to(root).with_suffix("").as_posix().replace("_", "-"): path for path in files}


def summary_of(path: Path) -> tuple[str, list[str]]:
    """Return a scenario's first line of documentation and its marked functions."""
    tree = ast.parse(path.read_bytes())
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    marked = [f.name for f in functions if any("scenario" in ast.unparse(d) for d in f.decorator_list)]
    return (ast.get_docstring(tree) or "").partition("\n")[0], marked


def sources_of(target: str) -> list[Source]:
    place, function = target, None
    if (match := re.fullmatch(r"(.+):([^:/\\]*)", target)) and not os.path.exists(target):
        place, function = match.groups()
        if not function:
            raise UsageError(f"{target!r} names no function after the colon.")
    path, known = Path(place), built_ins()
    if place in known and not path.is_file():
        module = f"{_SCENARIOS}.{place.replace('-', '_').replace('/', '.')}"
        return [Source(place, module=module, function=function)]
    if path.is_file():
        if path.suffix != ".py":
            raise UsageError(f"{place} is not a Python file. For a checkpoint, use `memleak inspect`.")
        return [Source(place, path=str(path.absolute()), function=function)]
    if place and path.is_dir():
        return _in_folder(path, function)
    if re.fullmatch(r"[^\W\d]\w*(\.\w+)*", place) and not place.endswith(".py") and _is_importable(place):
        return [Source(place, module=place, function=function)]
    neighbours = [str(file) for file in path.parent.glob("*.py")] if path.parent.is_dir() else []
    advice = suggest(place, neighbours if place.endswith(".py") and neighbours else known)
    raise UsageError(
        f"Unknown target {place!r}: it is not a built-in, a file, a folder or a module. {advice}"
    )


def is_plainly_unmarked(source: Source) -> bool:
    """Say whether the file's text alone shows that the function exists and has no decorator."""
    try:
        tree = ast.parse(Path(source.path or "").read_bytes())
    except (OSError, SyntaxError, ValueError):
        return False
    mentions = [n for n in ast.walk(tree) if isinstance(n, ast.Name) and n.id == source.function]
    found = [n for n in tree.body if isinstance(n, ast.FunctionDef) and n.name == source.function]
    return len(found) == 1 and not found[0].decorator_list and not mentions


def _is_importable(module: str) -> bool:
    top = module.partition(".")[0]
    try:
        return Path(top).is_dir() or Path(f"{top}.py").is_file() or importlib.util.find_spec(top) is not None
    except ValueError:
        return False


def _in_folder(folder: Path, function: str | None) -> list[Source]:
    """Importing a script runs it, so only files that can hold what is asked for are taken."""
    pattern = rf"^def {re.escape(function)}\b".encode() if function else rb"\bscenario\b"
    sources = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(f for f in folders if f[0] != "." and not Path(parent, f, "pyvenv.cfg").exists())
        for file in (Path(parent, name) for name in sorted(names) if name.endswith(".py")):
            text = file.read_bytes() if file.is_file() else b""
            if re.search(pattern, text, re.MULTILINE) and (function or b"memleak" in text):
                path = str(file.absolute())
                sources.append(Source(str(file), path=path, function=function, is_optional=True))
    if not sources:
        wanted = f"defines {function}()" if function else "has a function marked with @memleak.scenario"
        raise UsageError(f"No file in {folder} {wanted}. Name one workload as FILE.py:FUNCTION.")
    return sources


def refuse_notebook(file: str) -> None:
    """Its JSON is often valid Python, which would run and do nothing."""
    if file.lower().endswith(".ipynb"):
        convert = f"`jupyter nbconvert --to script {shlex.quote(file)}`"
        cure = (
            f"Make a script of it with {convert}, or measure a cell with `%load_ext memleak` and `%%memleak`."
        )
        raise UsageError(f"{file} is a notebook, not a script. {cure}")


def command_of(words: Sequence[str], folder: Path = Path()) -> list[str] | None:
    """Return the command to execute in a folder, or None if the first word is meant as a Python script."""
    first, file = words[0], folder / words[0]
    if first == "-m" or first.lower().endswith((".py", ".ipynb")):
        return None
    if not file.is_file():
        if os.sep not in first and shutil.which(first):
            return list(words)
        advice = suggest(first, (str(one.relative_to(folder)) for one in file.parent.glob("*.py")))
        raise UsageError(f"There is no script or command {first!r}. {advice}")
    try:
        with file.open("rb") as stream:
            head = stream.readline(256)
    except OSError as error:
        raise UsageError(f"Cannot read {first}: {error.strerror}.") from None
    is_script = head.startswith(b"#!")
    if not (head.startswith(b"\x7fELF") or first.endswith(".sh") or (is_script and b"python" not in head)):
        # A console script belongs to the Python on its first line, which may not be memleak's.
        return list(words) if is_script and file.parent.name == "bin" and os.access(file, os.X_OK) else None
    path = first if os.sep in first else os.path.join(".", first)
    if os.access(file, os.X_OK) or not (is_script or first.endswith(".sh")):
        return [path, *words[1:]]
    return [*(os.fsdecode(head[2:]).strip().split(maxsplit=1) if is_script else ["bash"]), path, *words[1:]]
