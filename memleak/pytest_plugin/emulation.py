"""Starts the emulated GPU for a pytest run that asks for it."""

import os
from typing import Any

import pytest

from memleak.emulator.choice import emulate_if_asked
from memleak.pytest_plugin import PROTECTION
from memleak.pytest_plugin.protection import Protection
from memleak.settings import UNDO_LOG, load_settings
from memleak.system.errors import UsageError
from memleak.undo.library import leave_outer_log


def start(config: pytest.Config, flags: dict[str, Any]) -> None:
    counts = [name for name in ("gpus", "world_size", "rank") if str(flags[name]).isdecimal()]
    flags = flags | {name: int(flags[name]) for name in counts}
    try:
        settings = load_settings(config.rootpath).updated(write_files=flags["write_files"])
        is_emulated = emulate_if_asked(settings, flags)
        if (
            "PYTEST_XDIST_WORKER" in os.environ and UNDO_LOG in os.environ
        ):  # which shares its controller's log
            return
        if is_emulated and not settings.write_files:
            config.pluginmanager.register(Protection(config), PROTECTION)
        else:
            leave_outer_log()
    except UsageError as error:
        raise pytest.UsageError(f"memleak: {error}") from None
