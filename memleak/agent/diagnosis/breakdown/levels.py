"""What each metric is made of, at the moment when that metric is highest."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from memleak.agent.diagnosis.breakdown.blocks import SortedBlock
from memleak.agent.diagnosis.breakdown.journal import NEVER, Slot
from memleak.agent.diagnosis.breakdown.replay import highest_moment
from memleak.agent.diagnosis.breakdown.views import Key, parts_of, sizes_at
from memleak.model.breakdown import CATEGORY_METRICS, HOST_PEAK, Level


class SortedStep(NamedTuple):
    blocks: list[SortedBlock]
    start: int

    def highest(self, category: str | None = None) -> Counter[Key]:
        blocks = [block for block in self.blocks if category in (None, self._category_of(block))]
        return sizes_at(blocks, highest_moment(blocks, self.start)[1])

    def _category_of(self, block: SortedBlock) -> str:
        """Only a graph saves activations. Those of an evaluation would hide the training's."""
        if block.category != "activations" or block.maker.context.has_graph:
            return block.category
        return "temporaries" if self.start < block.born and block.died != NEVER else "other"


def levels_of(device: str, step_of: Callable[[str, Slot], SortedStep | None]) -> tuple[list[Level], bool]:
    """Return them, and whether any activation is recomputed."""
    if not (peak := step_of(device, Slot.MEASURED)):
        return [], False
    steps = [peak, *filter(None, [step_of(device, Slot.MOST_ACTIVATIONS)])]

    def sizes() -> Iterator[tuple[str, Counter[Key]]]:
        yield "peak_bytes", peak.highest()
        yield "resident_bytes", sizes_at(peak.blocks, NEVER - 1)
        for metric, category in CATEGORY_METRICS.items():
            yield metric, max((step.highest(category) for step in steps), key=Counter.total)
        if setup := step_of(device, Slot.SETUP):
            yield "setup_peak_bytes", setup.highest()
        if device != "cpu" and (host := step_of("cpu", Slot.MEASURED)):
            yield HOST_PEAK, host.highest()

    levels = [Level(metric, found.total(), parts_of(found)) for metric, found in sizes()]
    return levels, any(block.maker.is_recomputed for step in steps for block in step.blocks)
