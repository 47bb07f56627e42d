"""The options that the measuring commands share. Each defaults to None, so that the configuration applies."""

import functools
import logging
import shlex
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from memleak.system.errors import UsageError
from memleak.system.outputs import Occupied, require_output

_EMULATOR_OPTIONS: dict[str, dict[str, Any]] = {
    "gpu": {"metavar": "CARD[:SIZE]", "help": "Emulate this card, such as h100 or h100:40GiB."},
    "gpus": {"type": int, "metavar": "N", "help": "Emulate N cards.  [default: one for each rank]"},
    "values": {"metavar": "auto|all|none", "help": "What the emulator computes.  [default: auto]"},
    "world_size": {"type": int, "metavar": "N", "help": "Emulate just one rank of N."},
    "rank": {"type": int, "metavar": "R", "help": "Which rank of --world-size.  [default: 0]"},
}
WRITE_FILES: dict[str, Any] = {
    "is_flag": True,
    "default": None,
    "help": "Keep the files that the program writes. Emulated checkpoints may hold zeros.",
}
_OPTIONS = {
    "device": {"metavar": "auto|cpu|cuda[:N]|sim", "help": "Where to run and measure.  [default: auto]"},
    **_EMULATOR_OPTIONS,
    "steps": {"type": int, "metavar": "N", "help": "Run exactly N measured steps."},
    "warmup": {"type": int, "metavar": "N", "help": "Steps before measuring.  [default: 5]"},
    "max_time": {
        "type": float,
        "metavar": "SECONDS",
        "help": "Time limit for a workload without --steps.  [default: 60]",
    },
    "timeout": {"type": float, "metavar": "SECONDS", "help": "Time limit for set-up or one step."},
    "ranks": {"type": int, "metavar": "N", "help": "Run on N ranks."},
    "threads": {"type": int, "metavar": "N", "help": "CPU threads. They affect CPU peaks.  [default: 1]"},
    "seed": {"type": int, "metavar": "N", "help": "Seed for torch, NumPy and random.  [default: 0]"},
    "limit": {"multiple": True, "metavar": "METRIC=VALUE", "help": "Fail above this, e.g. peak_bytes=64MiB."},
    "tolerate": {"multiple": True, "metavar": "RESOURCE=RATE", "help": "Accept this growth per step."},
    "ignore": {
        "multiple": True,
        "metavar": "SITE",
        "help": "Do not fail on growth from FILE[:LINE] or a module.",
    },
    "strict": {"is_flag": True, "default": None, "help": "Fail slow growth of plain Python data too."},
    "breakdown": {"is_flag": True, "default": None, "help": "Say what the peak is made of."},
    "write_files": WRITE_FILES,
}


def check_output(kind: str, path: str | None, *, among: bool = False) -> str | None:
    """Check the value of the option of that name. `among` compares it with the other arguments too."""
    if path is None or path == "-":
        return path
    given = click.get_current_context().params if among else {}
    values = (
        one
        for name, value in given.items()
        if name != kind
        for one in (value if type(value) is tuple else [value])
    )
    try:
        require_output(Path(path), kind, [one for one in values if isinstance(one, str | Path)])
    except Occupied as error:
        cure = f"Name a new file, or add a file name after it: {_with_file(kind, error.kind.example)}"
        raise UsageError(f"{error.problem} --{kind} takes the file to write. {cure}") from None
    return path


def _with_file(kind: str, file: str) -> str:
    """Return the command as it was typed, with a file put after an option."""
    words = [
        part
        for word in sys.argv[1:]
        for part in (word.split("=", 1) if word.startswith(f"--{kind}=") else [word])
    ]
    after = words.index(f"--{kind}") + 1 if f"--{kind}" in words else len(words)
    return shlex.join(["memleak", *words[:after], file, *words[after:]])


def output_option(kind: str, text: str) -> dict[str, Any]:
    """It is checked as it is read, since an argument that it has swallowed would be reported first."""
    return {"metavar": "FILE", "help": text, "callback": lambda _, __, path: check_output(kind, path)}


snapshot_option = click.option(
    "--snapshot", **output_option("snapshot", "On a finding, save a CUDA snapshot.")
)
show_output_option = click.option("--show-output", is_flag=True, help="Show what the workloads print.")
capture_option = click.option(
    "--capture", metavar="DIR", help="Keep the raw samples, for `memleak report DIR`."
)


def _be_verbose(context: click.Context, option: click.Parameter, is_set: bool) -> None:
    context.meta["memleak.verbose"] = is_set
    if is_set:
        handler, logger = logging.StreamHandler(), logging.getLogger("memleak")
        handler.setFormatter(logging.Formatter("memleak: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)


def is_verbose() -> bool:
    return bool(click.get_current_context().meta.get("memleak.verbose"))


VERBOSE = {
    "is_flag": True,
    "expose_value": False,
    "callback": _be_verbose,
    "help": "Show every note, and log each decision.",
}


def with_options(function: Callable[..., None], options: dict[str, dict[str, Any]]) -> Callable[..., None]:
    """Add options to a command, which its help lists in the order given."""
    for name, attributes in reversed(options.items()):
        function = click.option(f"--{name.replace('_', '-')}", **attributes)(function)
    return function


with_emulator_options = functools.partial(with_options, options=_EMULATOR_OPTIONS)


def parse_pairs(option: str, items: Iterable[str]) -> dict[str, str]:
    pairs = {}
    for item in items:
        name, separator, value = item.partition("=")
        if not separator:
            raise UsageError(f"--{option} takes NAME=VALUE, not {item!r}.")
        pairs[name.strip()] = value
    return pairs


def as_arguments(flags: dict[str, Any]) -> list[str]:
    """Write flags as they would be typed."""
    arguments = []
    for name, value in flags.items():
        option = "--limit" if name == "limits" else f"--{name.replace('_', '-')}"
        if isinstance(value, dict):
            value = tuple(f"{key}={item}" for key, item in value.items())
        for item in value if isinstance(value, tuple) else () if value is None else (value,):
            arguments += [option] if item is True else [option, str(item)]
    return arguments


def with_settings(*, without: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the options to a command, which receives them as `flags`, ready for `Settings.updated`."""
    names = [name for name in _OPTIONS if name not in without]

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(function)
        def command(**options: Any) -> None:
            flags = {name: options.pop(name) for name in names}
            flags["limits"] = parse_pairs("limit", flags.pop("limit"))
            flags["tolerate"] = parse_pairs("tolerate", flags.get("tolerate", ()))
            flags |= {name: flags.get(name) or None for name in ("strict", "breakdown", "write_files")}
            function(flags=flags, **options)

        return with_options(command, {name: _OPTIONS[name] for name in names})

    return decorate
