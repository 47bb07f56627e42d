"""Says whether a device's tensors grow, by what survives. Their bytes alone also rise with the input."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from memleak.analysis.trend import LEAST_STEPS, MIN_ADAPTIVE_STEPS, MIN_STEPS, SHORT_SHARE, Run, Trend, assess
from memleak.model.results import Series

_TURNED_OVER = 1 / 3  # of a window's blocks must die as others come. Where few do, the next may be just due
_RECENT = 1 / 4  # of the run. After a later rise, the next may be an epoch away


class Tensors(NamedTuple):
    """The series of one device. Old captures and some allocators have no ages, and there blocks stand in."""

    size: Series
    blocks: Series
    generations: Series | None = None  # how many steps still have a live block
    turnover: Series | None = None  # the sum of the ages at which the others lost their last
    oldest: Series | None = None  # the age of the oldest live block that a measured step made
    carried: Series | None = None  # the bytes that were not seen to be newly computed


class Survival(NamedTuple):
    trend: Trend
    blocks_per_step: float = 0  # that pile up
    is_afresh: bool = False  # the bytes rise, but no old block stays or is carried over
    needs_origins: bool = False  # only the `carried` series can tell that


def between(series: Series, first: float, last: float) -> Series:
    part = slice(bisect_left(series.steps, first), bisect_right(series.steps, last))
    return Series(series.name, series.device, series.unit, series.steps[part], series.values[part])


def _assess(series: Series, run: Run, first: float = -math.inf, last: float = math.inf) -> Trend:
    part = between(series, first, last)
    return assess(part.steps, part.values, run)


def assess_tensors(tensors: Tensors, run: Run, after: int = 0) -> Survival:
    """`after` has the bytes after the last step."""
    size, ages, turnover = tensors.size, tensors.generations or tensors.blocks, tensors.turnover
    first, last = size.steps[0], size.steps[-1]
    sized = whole = assess(size.steps, size.values, run, after=after)
    aged, counted = _assess(ages, run), _assess(tensors.blocks, run)
    filled = max(aged.last_rise or 0, 0 if counted.noise else counted.last_rise or 0)
    is_open = {aged.state, counted.state, sized.state} != {"flat"}
    if is_window := bool(is_open and turnover and _is_full_window(ages, turnover, filled)):
        first, aged = filled, _assess(ages, run, filled)
    if is_window or aged.ended_at:
        sized, counted = (_assess(one, run, first, aged.ended_at or last) for one in (size, tensors.blocks))
    trend, blocks, is_afresh, _ = _survival(tensors, aged, sized, counted, run)
    if is_window and (blocks or last - first < (MIN_ADAPTIVE_STEPS if run is Run.GOES_ON else MIN_STEPS)):
        trend = trend.doubted(f"was still filling a bounded buffer at step {first:,}")
    elif run is Run.GOES_ON and trend.state == "flat" and first > max(0, last - MIN_STEPS):
        trend = trend.doubted(f"was first seen at step {first:,}")
    elif run is Run.HAS_ENDED and not is_window and (trend.state == "flat" or is_afresh):
        end = max(first, round((1 - SHORT_SHARE) * last))  # a short last stage may have freed the evidence
        before = assess_tensors(Tensors._make(s and between(s, first, end) for s in tensors), Run.WAS_CUT)
        if before.trend.state == "growing" and not before.is_afresh:
            trend, is_afresh = before.trend.doubted(f"grew until about step {end:,}"), False
    is_unsettled = {sized.state, trend.state} != {"flat"} or (sized.last_rise or 0) > _RECENT * last
    is_resized = is_unsettled and not blocks and (sized.noise > 0 or sized.rises > aged.rises)
    return Survival(replace(trend, bound=whole.bound), blocks, is_afresh, is_resized and bool(turnover))


def _is_full_window(ages: Series, turnover: Series, filled: int) -> bool:
    """Say whether the blocks of a climb began to die once it was over, and go on as fast as they came."""
    climb, rest = between(ages, 0, filled), between(ages, filled, ages.steps[-1])
    low = min(climb.values, default=0)
    if not climb.steps or len(rest.steps) < 2 or 2 * min(rest.values) < low + climb.values[-1]:
        return False
    length = filled - max(step for step, value in zip(climb.steps, climb.values, strict=True) if value == low)
    oldest = [0.0, 0.0]  # of the ages at death before and since, but for what was born in set-up
    for (a, x), (b, y) in pairwise(zip(turnover.steps, turnover.values, strict=True)):
        for age in (y - x, (y - x) / (b - a)):  # in a long run a sample stands for several steps
            oldest[b > filled] = max(oldest[b > filled], age * (age < b))
    since = between(turnover, filled, rest.steps[-1]).values
    # Each block that is replaced in its turn adds one to the sum of ages in a step.
    is_sustained = since[-1] - since[0] >= _TURNED_OVER * (min(rest.values) - low) * (rest.steps[-1] - filled)
    return is_sustained and oldest[True] > max(length / 2, 2 * oldest[False])


def _survival(tensors: Tensors, aged: Trend, sized: Trend, counted: Trend, run: Run) -> Survival:
    if aged.state == "doubt" and aged.rises > 1 and sized.state == counted.state == "growing":
        aged = counted  # births that share a step with others can hide a rise
    is_confirmed = "growing" in (sized.state, counted.state) and _has_survivors(tensors.oldest, aged)
    if is_confirmed and (aged.state == "growing" or aged.ended_at):
        trend = replace(aged, per_step=max(0, sized.per_step), acceleration=sized.acceleration)
        trend = replace(trend, noise=sized.noise, is_rough=sized.is_rough or sized.state != "growing")
        return Survival(trend, max(aged.per_step, counted.per_step))
    rest = _lengthening(tensors, aged, sized, run)
    # Blocks that replace as many others, as in a ring that was made beforehand, take no more memory.
    is_replacing = sized.state == counted.state == "flat" and not (sized.has_fallen and counted.has_fallen)
    if aged.state == "flat" or is_replacing or (rest.trend.state == "growing" and not rest.is_afresh):
        return rest
    trend = replace(aged, per_step=sized.per_step, gap=max(aged.gap, sized.gap))
    return Survival(trend.doubted(aged.doubt or "swings upwards"))


def _has_survivors(oldest: Series | None, growth: Trend) -> bool:
    """Say whether a block from its beginning was alive at its end. Two sawteeth can lift a floor without."""
    part = oldest and between(oldest, growth.since + 1, growth.ended_at or oldest.steps[-1])
    return not (part and part.steps) or part.steps[-1] - part.values[-1] < growth.since


def _lengthening(tensors: Tensors, aged: Trend, sized: Trend, run: Run) -> Survival:
    """No blocks pile up. So the bytes grow only if a block is replaced by a longer copy of itself."""
    is_growing, rise = sized.state == "growing", sized.last_rise
    if tensors.generations is None or (aged.noise and is_growing and _has_survivors(tensors.oldest, sized)):
        return Survival(sized)
    if is_growing and _assess(tensors.blocks, run, sized.since).state == "growing":  # as in a last epoch
        return Survival(sized.doubted("swings upwards"))
    last = sized.ended_at or tensors.size.steps[-1]
    followed = between(tensors.carried, 0, last).steps if tensors.carried else []
    start, end = (followed[0], followed[-1]) if followed else (last, 0)
    copied = _assess(tensors.carried, run, 0, last) if tensors.carried else Trend("flat")
    if copied.state == "growing" and (is_growing or (2 * start < last and end >= (1 - SHORT_SHARE) * last)):
        return Survival(replace(copied, ended_at=sized.ended_at or copied.ended_at))
    if not start < (rise or end) <= end:  # the last rise went unobserved
        doubt = "rose too late to distinguish a growing tensor from larger inputs"
        return Survival(sized.doubted(doubt) if is_growing and last > LEAST_STEPS + 1 else sized)
    if sized.state == "flat" or copied.state == "growing" or (rise and (copied.last_rise or 0) >= rise):
        return Survival(sized)
    if rise and 2 * (copied.last_rise or 0) > last:
        return Survival(sized.doubted(f"was still rising at step {copied.last_rise:,}"))
    is_afresh = copied.state == "flat" and (
        is_growing or bool(rise and not sized.noise)
    )  # the rest stood still
    return Survival(sized if is_afresh else copied, is_afresh=is_afresh)
