"""Which cards to try, and how much of each is left to the CUDA context and to NCCL."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from memleak.emulator.choice import chosen_emulation
from memleak.emulator.launch import Emulation, card_environment
from memleak.model.cards import MIB, Card
from memleak.model.units import format_bytes
from memleak.settings import EMULATED_CARD, NO_GPU, Settings
from memleak.system.errors import UsageError

# docs/fit.md has the sources of these two.
DEFAULT_HEADROOM = 1024 * MIB
BYTES_PER_COMMUNICATOR = 1024 * MIB


def chosen_cards(gpus: Sequence[str], configured: Settings, flags: Mapping[str, Any]) -> list[Emulation]:
    """Return an emulation for each card, or none for this machine's own devices."""
    chosen = [chosen_emulation(configured, {**flags, "gpu": gpu}) for gpu in gpus]
    chosen = chosen or [chosen_emulation(configured, flags)]
    if None in chosen and len(chosen) > 1:
        raise UsageError(f"--gpu {NO_GPU} cannot be given beside a card.")
    return list({one.card: one for one in chosen if one}.values())


def require_room(card: Card, headroom: int) -> None:
    if card.capacity - headroom < 2 * MIB:
        sizes = f"{format_bytes(headroom)} leaves nothing of a {card.name} with {format_bytes(card.capacity)}"
        raise UsageError(f"A headroom of {sizes}. Give a smaller --headroom.")


def without_headroom(card: Card, headroom: int) -> dict[str, str]:
    """Return the environment that emulates what is left of the card."""
    left = replace(card, capacity=card.capacity - headroom)
    return card_environment(left) | {EMULATED_CARD: f"{left.name}:{left.capacity}"}
