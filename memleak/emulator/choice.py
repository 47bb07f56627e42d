"""Decides from flags and settings whether a command runs on the emulated GPU."""

import os
from collections.abc import Mapping
from typing import Any

from memleak.emulator.launch import Emulation, current_emulation, enter
from memleak.model.errors import UsageError
from memleak.settings import NO_GPU, Settings

_SWITCHED_OFF = "MEMLEAK_EMULATOR_OFF"  # tells `check`, which reads the settings again


def chosen_emulation(configured: Settings, flags: Mapping[str, Any]) -> Emulation | None:
    """Flags win over an emulation that is running, and that over the configuration."""
    running = current_emulation()
    if running:
        configured = configured.updated(gpu=running.gpu, gpus=running.gpus, values=running.values)
    settings = configured.updated(**{name: flags.get(name) for name in ("gpu", "gpus", "values", "device")})
    if settings.gpu in (None, NO_GPU):
        if running:
            raise UsageError(f"--gpu {NO_GPU} cannot end an emulation that `memleak emulate` started.")
        if given := [name for name in ("gpus", "values") if flags.get(name) is not None]:
            raise UsageError(f"--{given[0]} belongs to the emulated GPU, so it needs --gpu CARD.")
        return None
    if settings.device == "sim" and (flags.get("gpu") or running):
        raise UsageError("The sim device and the emulated GPU exclude each other. Choose one.")
    if settings.device in ("cpu", "sim") and not flags.get("gpu") and not running:
        return None
    assert settings.gpu is not None
    return Emulation(settings.gpu, settings.gpus, settings.values)


def emulate_if_asked(configured: Settings, flags: Mapping[str, Any]) -> bool:
    """Start the emulation that is asked for, in this process and its children. Return whether one is."""
    if emulation := chosen_emulation(configured, flags):
        enter(emulation)
    elif configured.gpu not in (None, NO_GPU):
        os.environ[_SWITCHED_OFF] = "1"
    return emulation is not None


def require_configured_gpu(settings: Settings) -> None:
    """A function of the API runs after torch's import, which is too late to start the emulator."""
    if _SWITCHED_OFF not in os.environ and chosen_emulation(settings, {}) and not current_emulation():
        raise UsageError(
            f"[tool.memleak] asks for an emulated {settings.gpu}, which must start before torch is imported. "
            f"Put `memleak emulate --gpu {settings.gpu}` in front of the command."
        )
