"""Which of the user's lines grow."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import truediv
from statistics import mode
from typing import NamedTuple

from memleak.capture.records import Evidence
from memleak.model.places import Place, Places
from memleak.system.stacks import Stack


@dataclass(frozen=True)
class Census:
    """The live tensor bytes by place, at one step."""

    step: int
    sizes: Mapping[Place, int]
    by_stack: Mapping[Stack, int]


def reference_census(censuses: Sequence[Census]) -> int:
    """Go far enough back to hold a rise of a doubling buffer, and no further, to omit what has filled up."""
    return max((i for i, census in enumerate(censuses) if census.step <= censuses[-1].step / 3), default=0)


class LineGrowth(NamedTuple):
    """What one place has gained."""

    size: int
    per_step: float
    is_exact: bool  # most intervals between censuses agree on the rate
    rises: int  # from one census to the next


def growing_places(censuses: Sequence[Census]) -> dict[Place, LineGrowth]:
    """Return the places that keep growing. The newest gradients, merely alive, outweigh a leak of 4 bytes."""
    if len(censuses) < 2:
        return {}
    early, late = len(censuses) // 2, len(censuses) - max(1, len(censuses) // 4)
    since, spans = reference_census(censuses), [b.step - a.step for a, b in pairwise(censuses)]
    growing = {}
    for place in censuses[-1].sizes:
        sizes = [census.sizes.get(place, 0) for census in censuses]
        gains = [after - before for before, after in pairwise(sizes)]
        largest_fall, gained = max(0, -min(gains)), sizes[-1] - sizes[since]
        if gained > largest_fall and (min(sizes[late:]) > max(sizes[:early]) or not largest_fall):
            rates = list(map(truediv, gains[since:], spans[since:]))
            is_exact = mode(rates) > 0 and rates.count(mode(rates)) > 0.7 * len(rates)
            rate = mode(rates) if is_exact else gained / sum(spans[since:])
            growing[place] = LineGrowth(
                sizes[-1] - min(sizes), rate, is_exact, sum(gain > 0 for gain in gains)
            )
    repeating = {place: growth for place, growth in growing.items() if growth.rises > 1}
    return repeating or growing  # beside real growth, a single rise is a name that was first bound late


def has_fallen(censuses: Sequence[Census]) -> bool:
    """Say whether some line has let go of what it had collected, which bends the total."""
    return any(place.frame for a, b in pairwise(censuses) for place in Counter(a.sizes) - Counter(b.sizes))


def blame(places: Places, evidence: Evidence, sizes: Mapping[Place, int], steps: int) -> None:
    """Fill in the sites, ignored or not, and their rates over `steps`."""
    evidence.lines.sites = places.sites(sizes, ignored=False)
    evidence.lines.ignored_sites = places.sites(sizes, ignored=True)
    evidence.lines.traced_steps = steps
    evidence.lines.per_step = sum(site.bytes for site in evidence.lines.sites) / max(1, steps)
    evidence.lines.ignored_per_step = sum(site.bytes for site in evidence.lines.ignored_sites) / max(1, steps)
