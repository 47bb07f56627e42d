"""Plays a step's blocks again: for its timeline, and to see what its peak would be after a change."""

from collections.abc import Iterable, Iterator, Sequence

from memleak.agent.diagnosis.breakdown.blocks import SortedBlock
from memleak.agent.diagnosis.breakdown.journal import NEVER
from memleak.model.breakdown import CATEGORIES, Timeline

_POINTS = 160


def _events(blocks: Iterable[SortedBlock]) -> Iterator[tuple[int, int, SortedBlock]]:
    """Yield the time and the change in bytes of each coming and going, in order."""
    events = []
    for block in blocks:
        events.append((block.born, block.size, block))
        if block.died != NEVER:
            events.append((block.died, -block.size, block))
    return iter(sorted(events, key=lambda event: event[:2]))


def highest_moment(blocks: Iterable[SortedBlock], start: int) -> tuple[int, int]:
    """Return the most bytes that these blocks take together after `start`, and when they first do."""
    level, highest = 0, (0, start)
    for time, change, _ in _events(blocks):
        level += change
        if time <= start or level > highest[0]:
            highest = level, max(time, start)
    return highest


def highest_level(blocks: Iterable[SortedBlock], start: int) -> int:
    return highest_moment(blocks, start)[0]


def timeline_of(blocks: Sequence[SortedBlock], start: int, peak_at: int) -> Timeline:
    """Each point is the highest moment of its stretch, so that no spike is lost."""
    end = max((time for block in blocks for time in (block.born, block.died) if time != NEVER), default=0)
    stretch = max(1, -(-(end - start) // _POINTS))
    levels, total, phase = dict.fromkeys(CATEGORIES, 0), 0, "other"
    points: dict[int, tuple[tuple[bool, int], list[int], str]] = {0: ((False, 0), [*levels.values()], phase)}

    def index_of(time: int) -> int:
        return max(0, -(-(time - start) // stretch))

    for time, change, block in _events(blocks):
        levels[block.category] += change
        total += change
        if change > 0 and time > start:
            phase = block.maker.phase
        index, height = index_of(time), (time <= peak_at and index_of(time) == index_of(peak_at), total)
        if index == 0 or index not in points or height > points[index][0] or time == peak_at:
            points[index] = ((True, NEVER) if time == peak_at else height, [*levels.values()], phase)
    rows = list(points.values())
    sizes = {name: [row[1][column] for row in rows] for column, name in enumerate(CATEGORIES)}
    peak = sum(index <= index_of(peak_at) for index in points) - 1
    return Timeline({name: row for name, row in sizes.items() if any(row)}, [row[2] for row in rows], peak)
