"""Puts a command, or this process and its children, on the emulated GPU."""

import ctypes
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from memleak.model.cards import Card, parse_card
from memleak.settings import EMULATED_CARD
from memleak.system.errors import UsageError
from memleak.system.ranks import LONE_RANK, rank_environments

CUDNN_DRIVER = "MEMLEAK_EMULATOR_CUDNN_DRIVER"
_TORCH_SETTINGS = {
    # Kernels that torch generates in Python would go round the operators that compute values.
    "TORCH_DISABLE_NATIVE_JIT": "1",
    "TORCH_DISABLE_NATIVE_AOT": "1",
    "TORCH_DISABLE_ADDR2LINE": "1",  # or a snapshot with C++ frames takes minutes
    "USE_PYTORCH_KERNEL_CACHE": "0",  # the empty kernels must never reach a real card
}
_LONE_RANK_SETTINGS = {
    "TORCH_GLOO_LAZY_INIT": "1",  # a gloo group can be made, and is refused only when it is used
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # or a thread polls the store, which is Python, as Python exits
}


@dataclass(frozen=True)
class World:
    """The job of which one rank runs, with no peers."""

    size: int
    rank: int = 0

    def environment(self, per_node: int) -> dict[str, str]:
        """Return what torchrun would set on nodes of so many cards."""
        per_node = min(per_node, self.size)
        node, local_rank = divmod(self.rank, per_node)
        numbers = dict.fromkeys(("RANK", "ROLE_RANK"), self.rank)
        numbers |= dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), self.size)
        numbers |= {"GROUP_RANK": node, "GROUP_WORLD_SIZE": -(-self.size // per_node)}
        own = {name: str(number) for name, number in numbers.items()}
        own[LONE_RANK] = f"{self.size} {self.rank}"
        return rank_environments(per_node)[local_rank] | own | _LONE_RANK_SETTINGS


@dataclass(frozen=True)
class Emulation:
    """What is asked of the emulator."""

    gpu: str
    gpus: int | None = None  # None gives each rank a card
    values: str = "auto"
    world: World | None = None

    @property
    def card(self) -> Card:
        return parse_card(self.gpu)

    @property
    def options(self) -> list[str]:
        """Those that ask for these cards."""
        options = ["--gpu", self.gpu, *(["--gpus", str(self.gpus)] if self.gpus else [])]
        return options + (["--world-size", str(self.world.size)] if self.world else [])


def current_emulation() -> Emulation | None:
    """Return the emulation that this process runs in."""
    if EMULATED_CARD not in os.environ or not hasattr(ctypes.CDLL(None), "memleak_emulator_notes"):
        return None
    gpus = os.environ.get("MEMLEAK_EMULATOR_GPUS")
    values = os.environ.get("MEMLEAK_EMULATOR_VALUES", "auto")
    world = World(*map(int, os.environ[LONE_RANK].split())) if LONE_RANK in os.environ else None
    return Emulation(os.environ[EMULATED_CARD], int(gpus) if gpus else None, values, world)


def lone_rank() -> World | None:
    """Return the job of which this process is the only rank that runs."""
    emulation = current_emulation()
    return emulation.world if emulation else None


def ranks_in_job(started: int | None = None) -> int | None:
    """Return the size of the job, given how many ranks memleak was asked to start."""
    world = lone_rank()
    return world.size if world else started


def emulated_card() -> str | None:
    """Return the name of the card that this process emulates."""
    emulation = current_emulation()
    return emulation.card.name if emulation else None


def card_environment(card: Card) -> dict[str, str]:
    """Return how the driver is told of a card."""
    figures = f"{card.capacity} {card.capability} {card.multiprocessors}"
    return {"MEMLEAK_EMULATOR_CARD": f"{figures} {card.product} (emulated)"}


def environment_for(emulation: Emulation, outer: Mapping[str, str]) -> dict[str, str]:
    """Return the environment in which any program gets the emulated GPU. Builds it on first use."""
    from memleak.emulator.build import DRIVER, NO_CARD, build_emulator

    card, folder = emulation.card, build_emulator()
    if ":" in str(folder):
        raise UsageError(f"The loader cannot read a path with a colon: {folder}. Set MEMLEAK_CACHE_DIR.")
    # A list of real cards means nothing here.
    environment = {name: value for name, value in outer.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment.pop("MEMLEAK_EMULATOR_GPUS", None)
    if emulation.gpus:
        environment["MEMLEAK_EMULATOR_GPUS"] = str(emulation.gpus)
    if emulation.world:
        environment |= emulation.world.environment(emulation.gpus or 1)
    preloaded = [name for name in re.split("[: ]", outer.get("LD_PRELOAD", "")) if Path(name).name != DRIVER]
    preloaded.append(DRIVER if " " in str(folder) else str(folder / DRIVER))  # the list is split at spaces
    return environment | _TORCH_SETTINGS | card_environment(card) | {
        EMULATED_CARD: emulation.gpu,
        "MEMLEAK_EMULATOR_VALUES": emulation.values,
        "LD_PRELOAD": ":".join(filter(None, preloaded)),
        "LD_LIBRARY_PATH": ":".join(filter(None, [str(folder), outer.get("LD_LIBRARY_PATH")])),
        CUDNN_DRIVER: str(folder / NO_CARD),
        "TRITON_LIBCUDA_PATH": str(folder),
        # Kernels that were tuned here must not be taken for tuned on a real card.
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
    }  # fmt: skip


def enter(emulation: Emulation) -> None:
    """Emulate in this process and in all that it starts. torch must not have been imported yet."""
    from memleak.emulator.build import DRIVER

    running = current_emulation()
    if running == emulation:
        return
    if "torch" in sys.modules:
        raise UsageError(
            f"torch was imported before the emulated GPU could start. "
            f"Put `memleak emulate --gpu {emulation.gpu}` in front of the command."
        )
    environment = environment_for(emulation, os.environ)
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)
    if running is None:
        ctypes.CDLL(os.path.join(environment["TRITON_LIBCUDA_PATH"], DRIVER), os.RTLD_GLOBAL)
