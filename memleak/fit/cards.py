"""Which cards to search on, and how much of each is left to the CUDA context."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from memleak.emulator.choice import chosen_emulation
from memleak.emulator.launch import Emulation
from memleak.model.cards import MIB
from memleak.model.units import format_bytes
from memleak.settings import NO_GPU, Settings
from memleak.system.errors import UsageError

# The lower end of the "about 1-2GB" in Accelerate's guide to big models. docs/fit.md has the sources.
DEFAULT_HEADROOM = 1024 * MIB


def chosen_cards(gpus: Sequence[str], configured: Settings, flags: Mapping[str, Any]) -> list[Emulation]:
    """Return an emulation for each card, or none for this machine's own devices."""
    chosen = [chosen_emulation(configured, {**flags, "gpu": gpu}) for gpu in gpus]
    chosen = chosen or [chosen_emulation(configured, flags)]
    if None in chosen and len(chosen) > 1:
        raise UsageError(f"--gpu {NO_GPU} cannot be given beside a card.")
    return list({one.card: one for one in chosen if one}.values())


def without_headroom(emulation: Emulation, headroom: int) -> Emulation:
    """Return the emulation of what is left of the card."""
    card = emulation.card
    if card.capacity - headroom < 2 * MIB:
        sizes = f"{format_bytes(headroom)} leaves nothing of a {card.name} with {format_bytes(card.capacity)}"
        raise UsageError(f"A headroom of {sizes}. Give a smaller --headroom.")
    return replace(emulation, gpu=f"{card.name}:{card.capacity - headroom}")
