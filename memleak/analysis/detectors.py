"""The four ways to detect that a floor rises. Each returns the rises, and none can give a pass."""

from collections.abc import Sequence
from itertools import pairwise

from memleak.analysis.floor import Floor

QUIET_STEPS = 512  # a cache that has gained nothing for so long is full. Nor can fewer steps show a logarithm
STEADY_RISES = 8  # two for each quarter of the growth
_EXACT_RISES = 5  # give four rates, which chance very seldom makes alike
_EXACT = 1.02  # rates that differ by less are no accident, however small beside the noise
_KEPT_PACE = 0.7  # chance seldom slows a leak by more, and a cache that is filling slows by more
# By the number of rises: how far their gaps may differ, and their sizes. 20 % either way makes 1.5.
_LIKE_RISES = {3: (1.35, 1.1), 4: (1.9, 1.5), 5: (3.5, 2.5)}
_DOUBLINGS = 5  # that a logarithm must have gained in
_LONG_SHARE, _LONG_STEPS = 3 / 16, 288  # either is enough for the last three quarters of the rises
_OVERDUE = 2  # times the longest recent gap


def quarters(rises: Sequence[int]) -> list[int]:
    return [rises[(len(rises) - 1) * k // 4] for k in range(5)]


def paces(floor: Floor, rises: Sequence[int]) -> list[float]:
    return [floor.rate(a, b) for a, b in pairwise(quarters(rises))]


def recent_gap(floor: Floor, rises: Sequence[int]) -> int:
    return max(floor.gaps(rises[-max(_EXACT_RISES, (len(rises) + 1) // 2) :]), default=floor.length)


def period_of(floor: Floor) -> int | None:
    """Return the usual interval of the large rises, if they are regular and several samples apart."""
    gaps = floor.gaps(rises := floor.large_rises())
    is_regular = gaps and max(gaps) <= _LIKE_RISES[5][0] * min(gaps)
    return round(sum(gaps) / len(gaps)) if is_regular and 2 * len(gaps) <= rises[-1] - rises[0] else None


def _lasting(floor: Floor, rises: list[int], least: float) -> list[int]:
    """Return the rises if they have gone on for long, come to more than `least`, and still go on."""
    last, steps = rises[-1], floor.steps
    is_long = steps[last] - steps[quarters(rises)[1]] >= min(_LONG_SHARE * floor.length, _LONG_STEPS)
    is_active = steps[floor.end] - steps[last] <= _OVERDUE * recent_gap(floor, rises)
    return rises if is_long and is_active and floor.levels[last] - floor.levels[rises[0]] > least else []


def exact(floor: Floor) -> list[int]:
    """Late rises at one exact rate. Among many, one allocation besides is overlooked."""
    rises = list(floor.gains)[-max(_EXACT_RISES, len(floor.rises(1 / 2))) :]
    rates = sorted(paces(floor, rises))[: 4 - (len(rises) >= STEADY_RISES)] if rises else []
    is_exact = len(rises) >= _EXACT_RISES and rates[-1] <= _EXACT * rates[0]
    return _lasting(floor, rises, floor.limit.total) if is_exact else []


def steady(floor: Floor) -> list[int]:
    """Many rises that keep their pace. Each half goes by its slower quarter, in case of a one-off."""
    if len(rises := floor.rises()) < STEADY_RISES:
        return []
    early, late = min((rates := paces(floor, rises))[:2]), min(rates[2:])
    keeps_pace = late >= _KEPT_PACE * early and late * floor.length > floor.threshold
    return _lasting(floor, rises, floor.threshold) if keeps_pace else []


def periodic(floor: Floor) -> list[int]:
    """A few like rises at like intervals, as from something that each epoch keeps."""
    rises = floor.large_rises()
    spreads = _LIKE_RISES.get(min(len(rises), max(_LIKE_RISES)))
    if not spreads or (len(rises) >= STEADY_RISES and not period_of(floor)):
        return []
    gaps, sizes = floor.gaps(rises), [floor.gains[i] for i in rises]
    alike = sizes[len(rises) > min(_LIKE_RISES) :]  # the first may bring new names with it
    is_alike = max(gaps) <= spreads[0] * min(gaps) and max(alike) <= spreads[1] * min(alike)
    return _lasting(floor, rises, floor.threshold) if is_alike and min(sizes) > floor.noise else []


def unending(floor: Floor) -> list[int]:
    """As much gain in each doubling of the run, as a logarithm has and a filling cache has not."""
    edges = [*(floor.index(2.0**-k) for k in range(_DOUBLINGS, 0, -1)), floor.end]
    gains = [floor.levels[b] - floor.levels[a] for a, b in pairwise(edges)]
    is_unending = floor.length >= QUIET_STEPS and all(0 < _KEPT_PACE * a <= b for a, b in pairwise(gains))
    return _lasting(floor, floor.rises(), floor.threshold) if is_unending else []
