"""Decides from flags and settings whether a command runs on the emulated GPU."""

import os
from collections.abc import Mapping
from typing import Any

from memleak.emulator.launch import Emulation, World, current_emulation, enter
from memleak.settings import NO_GPU, Settings
from memleak.system.errors import UsageError
from memleak.system.ranks import own_rank

_SWITCHED_OFF = "MEMLEAK_EMULATOR_OFF"  # tells `check`, which reads the settings again
_FLAGS = ("gpus", "values", "world_size", "rank")  # that mean nothing without a card


def chosen_emulation(configured: Settings, flags: Mapping[str, Any]) -> Emulation | None:
    """Flags win over an emulation that is running, and that over the configuration."""
    running = current_emulation()
    if running:
        configured = configured.updated(gpu=running.gpu, gpus=running.gpus, values=running.values)
        if running.world:
            configured = configured.updated(world_size=running.world.size, rank=running.world.rank)
    settings = configured.updated(**{name: flags.get(name) for name in ("gpu", "device", *_FLAGS)})
    if settings.gpu in (None, NO_GPU):
        if running:
            raise UsageError(f"--gpu {NO_GPU} cannot end an emulation that `memleak emulate` started.")
        if given := [name for name in _FLAGS if flags.get(name) is not None]:
            raise UsageError(_needs_a_card(given[0]))
        return None
    if settings.device == "sim" and (flags.get("gpu") or running):
        raise UsageError("The sim device and the emulated GPU exclude each other. Choose one.")
    if settings.device in ("cpu", "sim") and not flags.get("gpu") and not running:
        if flags.get("world_size"):
            raise UsageError(_needs_a_card("world_size"))
        return None
    assert settings.gpu is not None
    return Emulation(settings.gpu, settings.gpus, settings.values, _chosen_world(settings, flags, running))


def _needs_a_card(flag: str) -> str:
    return f"--{flag.replace('_', '-')} belongs to the emulated GPU, so it needs --gpu CARD."


def _chosen_world(settings: Settings, flags: Mapping[str, Any], running: Emulation | None) -> World | None:
    size, rank = settings.world_size, settings.rank or 0
    if size is None:
        if settings.rank is not None:
            raise UsageError("--rank chooses among the ranks of --world-size N, so give that too.")
        return None
    if flags.get("ranks") or own_rank() is not None:
        if not flags.get("world_size") and not (running and running.world):
            return None  # ranks that really run win over the configuration
        other = "--ranks" if flags.get("ranks") else "a launcher such as torchrun"
        raise UsageError(f"--world-size runs one rank with no peers, so it cannot be used with {other}.")
    if rank >= size:
        raise UsageError(f"A world of {size} has no rank {rank}. Its ranks are 0 to {size - 1}.")
    if settings.device == "cpu":
        raise UsageError("--world-size runs on the emulated GPU, so it cannot be used with --device cpu.")
    return World(size, rank)


def emulate_if_asked(configured: Settings, flags: Mapping[str, Any]) -> bool:
    """Start the emulation that is asked for, in this process and its children. Return whether one is."""
    if emulation := chosen_emulation(configured, flags):
        enter(emulation)
    elif configured.gpu not in (None, NO_GPU):
        os.environ[_SWITCHED_OFF] = "1"
    return emulation is not None


def lacks_configured_gpu(settings: Settings) -> bool:
    return (
        _SWITCHED_OFF not in os.environ and not current_emulation() and bool(chosen_emulation(settings, {}))
    )


def require_configured_gpu(settings: Settings) -> None:
    """A function of the API runs after torch's import, which is too late to start the emulator."""
    if lacks_configured_gpu(settings):
        raise UsageError(
            f"[tool.memleak] asks for an emulated {settings.gpu}, which must start before torch is imported. "
            f"Put `memleak emulate --gpu {settings.gpu}` in front of the command, "
            "or give pytest --memleak-gpu."
        )
