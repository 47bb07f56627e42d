"""Starts the emulated GPU for a pytest run that asks for it."""

from pathlib import Path
from typing import Any

import pytest

from memleak.emulator.choice import emulate_if_asked
from memleak.model.errors import UsageError
from memleak.settings import load_settings


def start(root: Path, flags: dict[str, Any]) -> None:
    counts = [name for name in ("gpus", "world_size", "rank") if str(flags[name]).isdecimal()]
    flags = flags | {name: int(flags[name]) for name in counts}
    try:
        emulate_if_asked(load_settings(root), flags)
    except UsageError as error:
        raise pytest.UsageError(f"memleak: {error}") from None
