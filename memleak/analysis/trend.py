"""Says whether one series grows: a detector fails it, one bound passes it, or it is in doubt."""

import enum
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from statistics import median
from typing import Literal

from memleak.analysis import detectors
from memleak.analysis.floor import LIKE_SIZE, Floor, lows_of, ups_of
from memleak.capture.kinds import NO_GROWTH, Limit

MIN_STEPS = 32  # fewer flat steps say too little for a pass
LEAST_STEPS = 8  # for any finding about growth, and for a pass when steps are slow
MIN_ADAPTIVE_STEPS = 128  # so that growth which starts late or comes rarely is seen
NOISY_STEPS = 1024  # a floor that wobbles needs so many to settle
MAX_STEPS = 16384  # of an adaptive run
SHORT_SHARE = 1 / 5  # of a run: a stage that is shorter proves nothing about the one before it
_QUIET_GAPS = 3  # without a rise, after which it has stopped
_CHANGED_PACE = 1.1  # from each quarter of the growth to the next, if it speeds up or slows down
_PAIRED, _AGREEING = 12, 1 / 8  # rises whose pairs give the rate, and the pairs that make it exact
_Values = Sequence[float]


class Run(enum.Enum):
    """Whether more steps can come."""

    GOES_ON = enum.auto()
    WAS_CUT = enum.auto()  # by memleak
    HAS_ENDED = enum.auto()


@dataclass(frozen=True)
class Trend:
    state: Literal["flat", "doubt", "growing"]
    per_step: float = 0
    bound: float = 0  # what stays grew by less in a step, over the second half of the run
    doubt: str = ""
    noise: float = 0  # how far the floor wobbles
    has_fallen: bool = False  # which could hide a gain
    rises: int = 0  # of the floor, after set-up
    last_rise: int | None = None  # its step
    since: int = 0  # a step by which the growth was under way
    gap: float = 1  # the most steps from one rise to the next
    period: int | None = None  # of rises that come at intervals
    is_rough: bool = False  # swings blur the rate
    is_slowing: bool = False
    acceleration: float = 0  # by how much the rate rises in a step
    ended_at: int | None = None  # the step at which the growth stopped or was freed

    def doubted(self, doubt: str) -> "Trend":
        return replace(self, state="doubt", doubt=doubt)


def assess(
    steps: Sequence[int], values: _Values, run: Run, limit: Limit = NO_GROWTH, after: int = 0
) -> Trend:
    """Judge a series. The value from `after` the last step can only confirm a rise that was due."""
    if len(steps) < 2 or steps[-1] == steps[0]:
        return Trend("flat")
    if max(values) - min(values) <= limit.total:
        return Trend("flat", bound=limit.per_step + 2 * (limit.total + 1) / (steps[-1] - steps[0]))
    trend = _bounded(floor := Floor(steps, values, limit), run)
    if growth := _detected(floor, trend):
        return growth
    longer = Floor([*steps, steps[-1] + 1], [*values, after], limit) if after > values[-1] else None
    if longer and (rises := detectors.periodic(longer)):
        return _described(longer, trend, rises)
    top = _end_of_stage(floor)
    if top and (growth := _detected(Floor(steps[: top + 1], values[: top + 1], limit), trend)):
        growth = replace(growth, last_rise=steps[top], ended_at=steps[top])
        return growth if run is Run.HAS_ENDED else growth.doubted(f"grew until step {steps[top]:,}")
    return trend


def _bounded(floor: Floor, run: Run) -> Trend:
    """Return the bound on late growth. It is flat if the floor has lately gained no more than noise does."""
    steps, levels, gains, half = floor.steps, floor.levels, floor.gains, floor.index(1 / 2)
    hidden = max(
        floor.fall, 0, *(a - b for a, b in pairwise(floor.values[half:]))
    )  # by something old that went
    most = levels[-1] - levels[half] + floor.threshold + hidden + 1
    bound = (most + floor.limit.per_step * (steps[-1] - steps[half])) / (floor.length // 2 or 1)
    rate = floor.limit.per_step + floor.rate(half, max(half, floor.end))
    last = max((steps[i] for i in gains if levels[floor.end] - levels[i - 1] > floor.threshold), default=None)
    trend = Trend("flat", rate, bound, "", floor.noise, floor.fall > 0)
    trend, large = replace(trend, rises=len(floor.rises()), last_rise=last), floor.large_rises()
    if run is Run.GOES_ON:
        is_swinging = floor.noise > floor.limit.total or levels[-1] - levels[floor.end] > floor.threshold
        if is_swinging and floor.length < NOISY_STEPS:
            return trend.doubted("varies too much to judge yet")
        # It has been level for three times as long as it took to get there, or for long enough.
        quiet = max(MIN_ADAPTIVE_STEPS, min(floor.length * 3 / 4, (floor.length + detectors.QUIET_STEPS) / 2))
    else:
        gap = detectors.recent_gap(floor, floor.rises())
        quiet = min(floor.length / 2, max(SHORT_SHARE * floor.length, _QUIET_GAPS * gap))
    late = [i for i in gains if steps[i] > steps[-1] - quiet]
    if run is not Run.GOES_ON and len(large) == 1 and _is_one_off(floor, large[0]):
        late = [i for i in late if i != large[0]]  # which the bound includes
    if sum(gains[i] for i in late) <= floor.threshold:
        return trend
    trend = replace(trend, gap=max(floor.gaps(large), default=1), period=detectors.period_of(floor))
    return trend.doubted(f"was still rising at step {last or steps[late[-1]]:,}")


def _is_one_off(floor: Floor, rise: int) -> bool:
    """It has settled, or only undoes a dip of one sample, as after the short last batch of an epoch."""
    is_recovery = rise >= 2 and floor.values[rise] <= floor.values[rise - 2]
    return is_recovery or floor.steps[-1] - floor.steps[rise] >= floor.limit.settling


def _end_of_stage(floor: Floor) -> int | None:
    """Return the top, if most of the run led up to it, and the rest is short or freed it for good."""
    top = floor.values.index(max(floor.values))
    before, since = floor.values[: top + 1], floor.values[top:]
    is_freed = 2 * min(since) < since[0] + min(before) and ups_of(since) < LIKE_SIZE * ups_of(before)
    return top if len(since) > 1 and top > floor.index(1 / 2 if is_freed else 1 - SHORT_SHARE) else None


def _detected(floor: Floor, trend: Trend) -> Trend | None:
    if rises := detectors.exact(floor) or detectors.steady(floor) or detectors.periodic(floor):
        return _described(floor, trend, rises)
    rises = detectors.unending(floor)
    return replace(_described(floor, trend, rises), is_slowing=True) if rises else None


def _described(floor: Floor, trend: Trend, rises: list[int]) -> Trend:
    """The rate is that on which pairs of late rises agree. A temporary skews only the pairs that it is in."""
    late = rises[-max(_PAIRED, len(rises) // 2) :]
    pairs = combinations(late[:: 1 + len(late) // (2 * _PAIRED)], 2)
    slopes = Counter(round(floor.rate(*pair), 6) for pair in pairs)
    (rate, votes), acceleration = slopes.most_common(1)[0], 0.0
    is_exact = votes >= max(min(3, slopes.total()), _AGREEING * slopes.total())
    paces, marks = detectors.paces(floor, rises), [floor.steps[i] for i in detectors.quarters(rises)]
    changes = [b / a for a, b in pairwise(paces)] if len(rises) >= 2 * detectors.STEADY_RISES else [1]
    if min(changes) > _CHANGED_PACE:
        acceleration = (paces[-1] - paces[0]) / (marks[3] - marks[0])
        rate = paces[-1] + acceleration * (marks[4] - marks[3]) / 2
    elif not is_exact:
        rate = median(slopes.elements())
    trend = replace(trend, state="growing", doubt="", per_step=floor.limit.per_step + rate, since=marks[1])
    trend = replace(trend, gap=detectors.recent_gap(floor, rises), period=detectors.period_of(floor))
    is_rough, is_slowing = not is_exact and floor.fall > floor.limit.total, max(changes) < 1 / _CHANGED_PACE
    return replace(trend, is_rough=is_rough, is_slowing=is_slowing, acceleration=acceleration)


def assess_total(steps: Sequence[int], values: _Values, limit: Limit) -> Trend:
    """Judge a series by its whole gain, less its largest jump. It may well have levelled off by now."""
    levels = lows_of(values)
    gains = [b - a for a, b in pairwise(levels)]
    if not gains or sum(gains) - max(gains) <= limit.total:
        return Trend("flat")
    middle = min(bisect_left(levels, (levels[0] + levels[-1]) / 2), len(levels) - 1)
    rate = (levels[middle] - levels[0]) / max(1, steps[middle] - steps[0])
    return Trend("growing", round(rate), is_slowing=steps[middle] < steps[-1] / 3)
