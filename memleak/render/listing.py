"""A chart's samples as a table, for readers who have no scripts or cannot see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, groupby

from memleak.model.results import Series

_FEWEST_ROWS, _MOST_ROWS = 20, 500


@dataclass(frozen=True)
class Listing:
    rows: list[list[str]]  # a step or a stretch of them, then a cell for each series
    listed: int  # of the steps that have a sample
    sampled: int


def listing_of(columns: Sequence[Series], most_cells: int) -> Listing:
    """List every sample if there is room, and otherwise round steps and each series' ends and extremes."""
    samples = [dict(zip(series.steps, series.values, strict=False)) for series in columns]
    steps = sorted(set().union(*samples))
    most = min(max(most_cells // (len(columns) + 1), _FEWEST_ROWS), _MOST_ROWS)
    # A row for each stretch over which nothing changes.
    stretches = [list(same) for _, same in groupby(steps, lambda step: [one.get(step) for one in samples])]
    if len(stretches) > most:
        stretches = [[step] for step in _chosen_steps(samples, most)]
    rows = []
    for stretch in stretches:
        first, last = stretch[0], stretch[-1]
        cells = [f"{one[first]:,}" if first in one else "" for one in samples]
        rows.append([f"{first:,}" if first == last else f"{first:,} to {last:,}", *cells])
    return Listing(rows, sum(map(len, stretches)), len(steps))


def _chosen_steps(samples: Sequence[dict[int, int]], most: int) -> list[int]:
    ends = {pick(one) for one in samples for pick in (min, max)}
    extremes = {pick(one, key=one.__getitem__) for one in samples for pick in (min, max)}
    length = max(ends) - min(ends)
    strides = (n * 10**power for power in count() for n in (1, 2, 5))
    chosen: set[int] = set()
    for stride in (stride for stride in strides if stride * most >= length):
        # The first sample from each round step on, since a costly counter is not read at every one.
        firsts = [{step // stride: step for step in sorted(one, reverse=True)} for one in samples]
        chosen = {step for one in firsts for step in one.values()}
        if len(chosen) <= most or stride > length:
            break
    return sorted(chosen | ends | extremes)
