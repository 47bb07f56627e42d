"""Starts the emulated GPU for a pytest run that asks for it."""

import contextlib
import os
from typing import Any

import pytest

from memleak.emulator.choice import emulate_if_asked, lacks_configured_gpu
from memleak.pytest_plugin import NEEDS_CARD, PROTECTION
from memleak.pytest_plugin.markers import read_markers
from memleak.pytest_plugin.protection import Protection
from memleak.pytest_plugin.suite import suite_of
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


def require_configured_card(item: pytest.Item) -> None:
    """Skip a measured test that the configuration puts on a card, in a run that has none."""
    with contextlib.suppress(UsageError):  # the test's call reports that
        settings = read_markers(item, suite_of(item.config).settings).settings
        if lacks_configured_gpu(settings):
            reason = f"{NEEDS_CARD} {settings.gpu}. Run such tests with --memleak-gpu {settings.gpu}."
            if item.config.getoption("memleak_baseline") or item.config.getoption("memleak_update"):
                pytest.fail(f"memleak: {reason}", pytrace=False)  # this run is the gate
            raise pytest.skip.Exception(reason, _use_item_location=True)
