"""Every setting, its default and its validation, whether it comes from a flag, a file or an argument."""

import functools
import math
import os
import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from memleak.model.cards import MAX_CARDS, parse_card
from memleak.model.results import RESOURCES, TENSOR_METRICS
from memleak.model.units import parse_share, parse_size
from memleak.system.errors import UsageError, suggest
from memleak.system.files import read_text

EMULATED_CARD = "MEMLEAK_EMULATOR_CHOICE"  # in the environment of an emulated process
UNDO_LOG = "MEMLEAK_UNDO_LOG"  # in that of a process whose changes to files may be taken back
NO_GPU = "none"  # as `gpu`, it overrides a card that the configuration names
VALUES = ("auto", "all", "none")
# Besides the CPU. Each names a module in agent/probes that has the functions of `base.Kind`.
DEVICE_KINDS = ("cuda", "sim")


@dataclass(frozen=True)
class Tolerance:
    """A difference counts only when it is above both parts."""

    relative: float
    absolute: float


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    steps: int | None = None  # None adapts the length to the evidence
    warmup: int = 5
    max_time: float = 60
    timeout: float = 300
    seed: int = 0
    threads: int = 1  # CPU peaks depend on the thread count
    ranks: int | None = None
    limits: dict[str, float] = field(default_factory=dict)
    tolerate: dict[str, float] = field(default_factory=dict)  # resource to growth per step
    ignore: list[str] = field(default_factory=list)  # allocation sites
    strict: bool = False  # plain Python data fails at any rate, like the rest
    max_waste_share: float = 0.10
    max_waste_bytes: float = 64 * 1024
    targets: list[str] = field(default_factory=list)
    scripts: dict[str, list[str]] = field(default_factory=dict)  # by name: a file or -m, and the arguments
    baseline: str = "memleak-baseline.json"
    tolerance: dict[str, Tolerance] = field(default_factory=dict)  # by metric, or "default"
    gpu: str | None = None  # the card to emulate
    gpus: int | None = None  # None gives each rank a card
    values: str = "auto"
    world_size: int | None = None  # emulates one rank of so many
    rank: int | None = None
    compare_emulated: bool = False
    breakdown: bool = False
    write_files: bool = False  # what an emulated run or one of `fit` does to files stands

    @property
    def has_peak_limit(self) -> bool:
        return not self.limits.keys().isdisjoint(TENSOR_METRICS)

    def updated(self, **given: Any) -> "Settings":
        """Return a copy with the given values validated and applied. None leaves a setting as it is."""
        changes = {}
        for name, value in given.items():
            if value is None:
                continue
            try:
                kind, parse = _PARSERS[name]
                parsed = parse(_typed(kind, value))
            except UsageError as error:
                raise UsageError(f"Bad {name.replace('_', '-')}: {error}") from None
            if name == "ignore":
                parsed = list(dict.fromkeys([*self.ignore, *parsed]))
            elif isinstance(parsed, dict):
                parsed = getattr(self, name) | parsed
            changes[name] = parsed
        if self.device == "cpu" and changes.get("gpu") not in (None, NO_GPU):
            changes.setdefault("device", "auto")  # or the card would be emulated and the host measured
        return replace(self, **changes)


DEFAULT_TOLERANCE = Tolerance(relative=0.05, absolute=4096)


def _typed(kind: Any, value: Any) -> Any:
    from memleak.model.documents import from_plain  # late, since cattrs would slow --help by half

    return from_plain(kind, value)


def _at_least(least: int) -> Callable[[int], int]:
    def parse(value: int) -> int:
        if value < least:
            raise UsageError(f"it must be {least} or more, not {value}.")
        return value

    return parse


def _filled(text: str) -> str:
    if not text.strip():
        raise UsageError("it is empty.")
    return text


def _seconds(value: float) -> float:
    if not 0 < value < math.inf:
        raise UsageError(f"it must be a number of seconds above zero, not {value}.")
    return float(value)


def _values(name: str) -> str:
    if name not in VALUES:
        raise UsageError(f"{name!r} is none of {', '.join(VALUES)}.")
    return name


def _device(value: Any) -> str:
    name, known = str(value), ["auto", "cpu", *DEVICE_KINDS]
    if not re.fullmatch(rf"auto|cpu(:0)?|({'|'.join(DEVICE_KINDS)})(:\d+)?", name):
        raise UsageError(f"unknown device {name!r}. {suggest(name.lower(), known)}")
    return name if name.startswith("cuda") else name.removesuffix(":0")


def _gpu(text: str) -> str:
    name = _filled(text).strip()
    if name.lower() == NO_GPU:
        return NO_GPU
    parse_card(name)
    return name


def _card_count(value: int) -> int:
    if _at_least(1)(value) > MAX_CARDS:
        raise UsageError(f"{value} is more than the {MAX_CARDS} cards that can be emulated.")
    return value


def _each(parse: Callable[[Any], Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    return lambda table: {_filled(name): parse(value) for name, value in table.items()}


def _rates(table: dict[str, Any]) -> dict[str, float]:
    rates = _each(parse_size)(table)
    known = [*RESOURCES, "cycle"]
    for name in rates:
        if name not in known:
            raise UsageError(f"unknown resource {name!r}. {suggest(name, known)}")
    return rates


def _tolerance(value: Any) -> Tolerance:
    """Read `10%`, `1MiB` or `10%,1MiB`. A part that is left out is zero."""
    if found := re.fullmatch(r"\s*(\d+),(\d+)\s*%\s*", str(value)):
        one, two = f"{found[1]}.{found[2]}%", f"{found[2]}%,{found[1]}B"
        readings = (
            f"For {one[:-1]} per cent write {one!r}, and for {found[2]} per cent and {found[1]} bytes {two!r}"
        )
        raise UsageError(f"{value!r} has two readings. {readings}.")
    parts = value.split(",") if isinstance(value, str) else [value]
    shares = [parse_share(part) for part in parts if "%" in str(part)]
    sizes = [parse_size(part) for part in parts if "%" not in str(part)]
    if len(shares) > 1 or len(sizes) > 1:
        raise UsageError(f"{value!r} is not a tolerance such as '5%', '4KiB' or '5%,4KiB'.")
    return Tolerance(relative=sum(shares), absolute=sum(sizes))


def _command(value: str) -> list[str]:
    try:
        words = shlex.split(_filled(value))
    except ValueError as error:
        raise UsageError(f"{value!r} cannot be split into arguments: {str(error).lower()}.") from None
    if words == ["-m"]:
        raise UsageError("'-m' names no module.")
    return words


def _scripts(table: dict[str, str]) -> dict[str, list[str]]:
    scripts = _each(_command)(table)
    for name in scripts:
        if not re.fullmatch(r"[\w-]+", name):
            raise UsageError(f"{name!r} is not a valid script name. Use letters, digits, '-' and '_'.")
    return scripts


# Each setting's type as it is written, and what checks or parses it from there.
_PARSERS: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "device": (Any, _device),
    **dict.fromkeys(("steps", "threads", "ranks", "world_size"), (int, _at_least(1))),
    **dict.fromkeys(("warmup", "seed", "rank"), (int, _at_least(0))),
    **dict.fromkeys(("max_time", "timeout"), (float, _seconds)),
    "limits": (dict[str, Any], _each(parse_size)),
    "tolerate": (dict[str, Any], _rates),
    **dict.fromkeys(("ignore", "targets"), (list[str], lambda texts: list(map(_filled, texts)))),
    "max_waste_share": (Any, parse_share),
    "max_waste_bytes": (Any, parse_size),
    "scripts": (dict[str, str], _scripts),
    "baseline": (str, _filled),
    "tolerance": (dict[str, Any], _each(_tolerance)),
    "gpu": (str, _gpu),
    "gpus": (int, _card_count),
    "values": (str, _values),
    **dict.fromkeys(("compare_emulated", "strict", "breakdown", "write_files"), (bool, bool)),
}


def find_project(start: Path | None = None) -> Path | None:
    """Return the nearest pyproject.toml with `[tool.memleak]` at or above `start`, or else the nearest."""
    folder = (start or Path.cwd()).resolve()
    candidates = (parent / "pyproject.toml" for parent in (folder, *folder.parents))
    nearest = None
    for path in filter(Path.is_file, candidates):
        if "memleak" in _tools_in(read_text(path), path):
            return path
        nearest = nearest or path
    return nearest


def project_folder() -> Path:
    return project.parent if (project := find_project()) else Path.cwd()


@functools.lru_cache(maxsize=8)  # every check asks again
def _tools_in(text: str, path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        tools = tomllib.loads(text).get("tool")
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    return tools if isinstance(tools, dict) else {}


def load_settings(start: Path | None = None) -> Settings:
    """Return the defaults, with the nearest `[tool.memleak]` applied."""
    if (path := find_project(start)) is None:
        return Settings()
    tools = _tools_in(read_text(path), path)
    try:
        table = _typed(dict[str, Any], tools.get("memleak", {}))
        for key in table:
            if key.replace("-", "_") not in _PARSERS:
                known = [name.replace("_", "-") for name in _PARSERS]
                raise UsageError(f"Unknown key {key!r}. {suggest(key, known)}")
        settings = Settings().updated(**{key.replace("-", "_"): value for key, value in table.items()})
        if both := [
            one for one in settings.targets if one in settings.scripts and (path.parent / one).exists()
        ]:
            raise UsageError(f"The target {both[0]!r} is both a path and a script. Rename the script.")
    except UsageError as error:
        raise UsageError(f"{path}, [tool.memleak]: {error}") from None
    if settings.device == "cpu" and EMULATED_CARD in os.environ:  # which a flag or `memleak emulate` chose
        settings = replace(settings, device="auto")
    targets = [
        _from_project(target, path.parent) for target in settings.targets if target not in settings.scripts
    ]
    return replace(settings, targets=targets, baseline=str(path.parent / settings.baseline))


def _from_project(target: str, root: Path) -> str:
    """Paths in the configuration start at its folder, wherever memleak is run from."""
    place, colon, function = target.partition(":")
    return os.path.relpath(root / place) + colon + function if (root / place).exists() else target
