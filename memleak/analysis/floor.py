"""The floor of a series: at each step, the level that it never again falls below. A leak lifts it."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise

from memleak.capture.kinds import Limit

WARM_SHARE = 1 / 8  # of a run, whose rises are set-up. As much at its end has had no time to fall back
LIKE_SIZE = 1 / 4  # of the largest rise or fall. One that has none so large beside it is a one-off
_BLOCKS = 16  # whose troughs show the noise
_LEAST_TOOTH = 1 / 20  # of the highest. What is lower is jitter on its flank
_LEEWAY = (1.1, 5)  # times the largest tooth that a further one may be, after one and after more
_ROUNDING = 1e-3  # that a fractional allowance leaves


def lows_of(values: Sequence[float]) -> list[float]:
    return list(accumulate(reversed(values), min))[::-1]


def ups_of(values: Sequence[float]) -> int:
    return sum(b > a for a, b in pairwise(values))


class Floor:
    """Its `levels` leave out the growth that the limit allows. `gains` has its rises, by sample."""

    def __init__(self, steps: Sequence[int], values: Sequence[float], limit: Limit) -> None:
        self.steps, self.values, self.limit, self.length = steps, values, limit, steps[-1] - steps[0]
        self.levels = lows_of([y - limit.per_step * x for x, y in zip(steps, values, strict=True)])
        dips = (i for i in range(len(values)) if not i or values[i] < values[i - 1])
        blocks = groupby(dips, lambda i: (steps[i] - steps[0]) * _BLOCKS // (self.length + 1))
        troughs = [min(values[i] for i in block) for _, block in blocks]
        self.fall, second, *_ = sorted([0, 0, *(a - b for a, b in pairwise(troughs))], reverse=True)
        self.noise = min(self.fall, second / LIKE_SIZE)
        self.threshold = limit.total + 2 * self.noise + _ROUNDING
        self.end = self._settle(teeth) if (teeth := self._teeth()) else len(values) - 1
        gains = ((i, self.levels[i] - self.levels[i - 1]) for i in range(1, self.end + 1))
        self.gains = {i: gain for i, gain in gains if gain > _ROUNDING}

    def index(self, share: float) -> int:
        """Return that of the last sample up to this share of the run."""
        return max(0, bisect_right(self.steps, self.steps[0] + share * self.length) - 1)

    def rises(self, after: float = WARM_SHARE) -> list[int]:
        start = self.index(after)
        return [i for i in self.gains if i > start]

    def large_rises(self) -> list[int]:
        least = LIKE_SIZE * max((self.gains[i] for i in self.rises()), default=0)
        return [i for i in self.rises() if self.gains[i] >= least]

    def gaps(self, samples: Sequence[int]) -> list[int]:
        return [self.steps[b] - self.steps[a] for a, b in pairwise(samples)]

    def rate(self, a: int, b: int) -> float:
        return (self.levels[b] - self.levels[a]) / max(1, self.steps[b] - self.steps[a])

    def _teeth(self) -> list[tuple[int, int]]:
        """Return where the series leaves the floor, as when an epoch gathers, and where it is back."""
        values, lows = self.values, lows_of(self.values)
        runs = (list(run) for is_up, run in groupby(range(len(lows)), lambda i: values[i] > lows[i]) if is_up)
        swings = {(max(0, r[0] - 1), r[-1] + 1): max(values[r[0] : r[-1] + 1]) - lows[r[0]] for r in runs}
        least = max(self.limit.total, _LEAST_TOOTH * max(swings.values(), default=0))
        return [tooth for tooth, swing in swings.items() if swing > least]

    def _climb(self, a: int, b: int) -> list[float]:
        """Return its height, its steps and its rises. The fall of a first one shows what the warm-up hid."""
        top = max(part := self.values[a : b + 1])
        scale = max(1, min(2, (top - part[-1]) / (top - part[0]))) if not a and top > part[0] else 1
        return [scale * size for size in (top - part[0], self.steps[b] - self.steps[a], ups_of(part))]

    def _settle(self, teeth: list[tuple[int, int]]) -> int:
        """Date each gain at the trough that shows it, and return up to where the floor is known."""
        largest, base = [*map(max, zip(*(self._climb(*tooth) for tooth in teeth), strict=True))], 0
        for start, trough in teeth:
            if self.steps[start] - self.steps[base] <= largest[1]:
                self.levels[base:trough] = [self.levels[base]] * (trough - base)
            base = trough
        # The last climb may yet fall back, unless it is far higher, longer or busier than any that did.
        drops = max(len(teeth), sum(a - b > _LEAST_TOOTH * largest[0] for a, b in pairwise(self.values)))
        last = len(self.values) - 1
        if any(a > _LEEWAY[drops > 1] * b for a, b in zip(self._climb(base, last), largest, strict=True)):
            return last
        return min(base, self.index(1 - WARM_SHARE)) if drops > _BLOCKS else base
