"""Makes a result say that it was emulated, on which card, and what was left out."""

import dataclasses

from memleak.emulator.launch import current_emulation
from memleak.emulator.notes import Omissions, describe, read_omissions, values_of
from memleak.model import routine_notes
from memleak.model.results import Result


def omissions_so_far() -> Omissions:
    """Return what a measurement that starts now must not be blamed for."""
    return read_omissions() if current_emulation() else Omissions()


def with_card(result: Result) -> Result:
    """Label a result that came from no measurement, such as that of a crash."""
    emulation = current_emulation()
    if emulation is None or result.emulated:
        return result
    return dataclasses.replace(result, emulated=True, gpu=emulation.card.name, values=None)


def with_emulation(result: Result, earlier: Omissions, *, describes_card: bool = True) -> Result:
    """Label a result that was measured in this process, after the `earlier` omissions."""
    emulation = current_emulation()
    if emulation is None:
        return result
    card, omissions = emulation.card, read_omissions() - earlier
    notes = [*result.notes, *describe(omissions)]
    if describes_card and card.description != card.name:
        notes.append(routine_notes.EMULATED_CARD.format(card.description))
    if (world := emulation.world) and world.size > 1:
        peers = "The others did not run, so what they would have sent is unknown."
        notes.append(f"This was rank {world.rank:,} of {world.size:,}. {peers}")
    return dataclasses.replace(result, emulated=True, gpu=card.name, values=values_of(omissions), notes=notes)
