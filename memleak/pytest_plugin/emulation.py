"""Starts the emulated GPU for a pytest run that asks for it."""

from pathlib import Path
from typing import Any

import pytest

from memleak.emulator.choice import emulate_if_asked
from memleak.model.errors import UsageError
from memleak.settings import load_settings


def start(root: Path, flags: dict[str, Any]) -> None:
    if str(flags["gpus"]).isdecimal():
        flags = flags | {"gpus": int(flags["gpus"])}
    try:
        emulate_if_asked(load_settings(root), flags)
    except UsageError as error:
        raise pytest.UsageError(f"memleak: {error}") from None
