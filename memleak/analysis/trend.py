"""Says whether one series grows. docs/verdicts.md explains the rule and its limits.

Everything rests on the floor: at each step, the level that the series never again falls below.
Noise, accumulation and evaluation phases come back down and leave the floor alone. A leak lifts it.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, combinations, pairwise
from statistics import median
from typing import Literal

# Fewer flat steps than this say too little for a pass.
MIN_STEPS = 32
LEAST_STEPS = 8  # for any finding about growth, and for a pass when steps are slow
# An adaptive run does not pass sooner, so that growth which starts late or comes rarely is seen.
MIN_ADAPTIVE_STEPS = 128
# A floor that wobbles needs this many steps to settle.
NOISY_STEPS = 1024
# Growth that slows down looks like a cache that fills, so a short run cannot convict it.
MIN_SLOWING_STEPS = 512
MAX_STEPS = 16384  # of an adaptive run

# Five rises give four rates, which chance very seldom makes alike.
_RISES = 5
# With this many rises in its second half, growth is steady enough to overlook one outlier.
_DENSE = 16
_NOISE_BLOCKS = 16
_LONGEST_TOOTH = 5  # times the highest before it
_TOO_SELDOM = "rises at regular intervals, but too seldom to be sure"


@dataclass(frozen=True)
class Trend:
    state: Literal["flat", "doubt", "growing"]
    per_step: float = 0
    gap: float = 1  # steps from one rise to the next
    is_slowing: bool = False
    noise: float = 0  # how far the floor wobbles
    is_rough: bool = False  # swings blur the rate
    doubt: str = ""
    period: int | None = None  # of rises that come at intervals
    acceleration: float = 0  # by how much the rate rises in a step


def assess(
    steps: Sequence[int],
    values: Sequence[float],
    *,
    allowance: float = 0,
    slack: float = 0,
    is_count: bool = False,
    final: bool = False,
    last_value: float | None = None,
) -> Trend:
    """Judge the samples from step 0 on.

    `allowance` is the growth per step that does not count, and `slack` a total that does not.
    `final` says that no more steps will come, so that waiting for better evidence is no option.
    `last_value` is from after the last step, and can only confirm a rise that was due.
    """
    if len(steps) < 2 or max(values) - min(values) <= slack:
        return Trend("flat")
    floor = _Floor(steps, values, allowance, slack)
    if growing := floor.growth(is_count):
        return growing
    if rising := floor.trough_growth():
        return rising
    if periodic := floor.periodic_growth(last_value):
        return periodic if final else replace(periodic, state="doubt", doubt=_TOO_SELDOM)
    return floor.calm(is_count, final)


def assess_total(steps: Sequence[int], values: Sequence[float], *, allowance: float, slack: float) -> Trend:
    """Judge a series by its whole gain, less its largest jump. It may well have levelled off by now."""
    levels = list(accumulate(reversed(values), min))[::-1]
    gains = [b - a for a, b in pairwise(levels)]
    total = sum(gains) - max(gains, default=0)
    if not gains or total <= slack + allowance * steps[-1]:
        return Trend("flat")
    middle = min(bisect_left(levels, (levels[0] + levels[-1]) / 2), len(levels) - 1)
    rate = (levels[middle] - levels[0]) / max(1, steps[middle] - steps[0])
    return Trend("growing", round(rate), is_slowing=steps[middle] < steps[-1] / 3)


class _Floor:
    def __init__(self, steps: Sequence[int], values: Sequence[float], allowance: float, slack: float) -> None:
        self.steps, self.values, self.allowance = steps, values, allowance
        self.length = steps[-1]
        self.slack = slack + 1e-3  # fractional allowances leave rounding errors
        excess = [value - allowance * step for step, value in zip(steps, values, strict=True)]
        self.levels = list(accumulate(reversed(excess), min))[::-1]
        self._minima = self._block_minima()
        self._falls = [(a - b, i) for i, (a, b) in enumerate(pairwise(values), start=1) if b < a]
        self._saw = self._saw_teeth()
        self.noise = max(self._noise(), self._unevenness())
        self.threshold = self.slack + 2 * self.noise
        self.is_mid_tooth = False
        self.teeth = self.last_trough = 0  # how often it has dropped by much, and at which step last
        self.end = self._trusted_end()
        self.rises = [i for i in range(1, self.end + 1) if self.levels[i] - self.levels[i - 1] > 1e-3]

    def _index(self, step: float) -> int:
        return min(bisect_left(self.steps, step), len(self.steps) - 1)

    def _block_minima(self) -> list[int]:
        edges = [self._index(self.length * k / _NOISE_BLOCKS) for k in range(_NOISE_BLOCKS)]
        blocks = (range(a, b) for a, b in pairwise([*edges, len(self.values)]) if b > a)
        return [min(block, key=self.values.__getitem__) for block in blocks]

    def _noise(self) -> float:
        """The second largest fall between the minima of equal blocks. The largest may be a one-off."""
        falls = sorted((self.values[a] - self.values[b] for a, b in pairwise(self._minima)), reverse=True)
        return max(0, falls[1]) if len(falls) > 1 else 0

    def _saw_teeth(self) -> list[tuple[float, int]]:
        """Return the falls of a series that climbs on most steps and seldom drops, as a KV cache does."""
        least = max(max(self._falls, default=(0, 0))[0] / 20, self.slack)
        teeth = [fall for fall in self._falls if fall[0] >= least]
        climbs = sum(b > a for a, b in pairwise(self.values))
        return teeth if 2 <= len(teeth) <= climbs / _DENSE and climbs > len(self.values) / 2 else []

    def _unevenness(self) -> float:
        """Where the last result outlives its call, the troughs differ as much as the teeth do."""
        troughs, heights = [self.values[i] for _, i in self._saw], [size for size, _ in self._saw]
        if not troughs or (len(troughs) >= _RISES and troughs == sorted(troughs)):
            return 0
        return min(max(troughs) - min(troughs), max(heights) - min(heights))

    def _climbs_as_before(self) -> bool:
        """Say whether the climb since the last drop of a saw is as steep as the one before that drop."""
        (_, before), (_, trough), last = *self._saw[-2:], len(self.values) - 1
        spans = [(a, b) for a, b in ((before, trough - 1), (trough, last)) if self.steps[b] > self.steps[a]]
        paces = [(self.values[b] - self.values[a]) / (self.steps[b] - self.steps[a]) for a, b in spans]
        is_tooth = self.values[last] - self.values[trough] <= _LONGEST_TOOTH * max(self._saw)[0]
        return is_tooth and len(paces) == 2 and max(paces) <= 1.1 * min(paces)

    def _trusted_end(self) -> int:
        """The newest samples have had no time to fall back, so the floor is trusted only up to here."""
        values, falls, last = self.values, self._falls, len(self.values) - 1
        tail = self._index(self.length * 7 / 8)
        largest = max(falls, default=(0, 0))[0]
        if largest <= self.slack:
            return last
        drops = [pair for pair in falls if pair[0] >= largest / 2]
        self.teeth, (fall, trough) = len(drops), drops[-1]
        self.last_trough = self.steps[trough]
        if self._saw and self._saw[-1][1] < tail and self._climbs_as_before():
            self.is_mid_tooth = True
            return self._saw[-1][1]
        if trough < tail:
            # A climb that an earlier one matches in height and pace is one more tooth of a saw.
            climb = values[last] - values[trough]
            pace = climb / (self.length - self.steps[trough])
            # After two teeth or more, it may also be a longer one, as when prompts ask for more tokens.
            leeway = _LONGEST_TOOTH if sum(size >= largest / 10 for size, _ in falls) > 1 else 1.1
            is_alike = climb <= 1.1 * largest or self._climbed_alike(trough, fall, pace)
            if climb <= leeway * largest and is_alike and fall <= 2 * pace * self.steps[trough]:
                self.is_mid_tooth = True
                return trough
            if falls[-1][1] < tail and all(self.steps[i] < self.length / 2 for _, i in falls):
                return last
        is_record = values[last] - max(values[:tail], default=values[last]) > self.threshold
        return last if is_record and trough < tail else tail

    def _climbed_alike(self, trough: int, fall: float, pace: float) -> bool:
        """Say whether what fell at `trough` had been collected at about this pace."""
        start = self._index(self.steps[trough] - fall / pace)
        return abs(self.values[start] - self.values[trough]) <= fall / 4

    def _rates(self, marks: Sequence[int]) -> list[float]:
        levels, steps = self.levels, self.steps
        return [(levels[b] - levels[a]) / (steps[b] - steps[a]) for a, b in pairwise(marks)]

    def _recent_gap(self, rises: Sequence[int]) -> int:
        """The longest wait for a rise, over the second half of the time up to the last one."""
        times = [0, *(self.steps[i] for i in rises)]
        return max(b - a for a, b in pairwise(times) if b >= times[-1] / 2)

    def _marks(self) -> tuple[list[int], int]:
        """Five rises spread over the second half of the growth, and how many rises they stand for."""
        times = [self.steps[i] for i in self.rises]
        first = bisect_left(times, times[-1] / 2)
        targets = (times[first] + (times[-1] - times[first]) * k / (_RISES - 1) for k in range(_RISES))
        marks = sorted({self.rises[bisect_right(times, target) - 1] for target in targets})
        count = max(_RISES, len(times) - first)
        if len(marks) < _RISES:  # the rises are few, or bunched
            marks = [self.rises[-count:][(count - 1) * k // (_RISES - 1)] for k in range(_RISES)]
        return marks, count

    def growth(self, is_count: bool) -> Trend | None:
        if len(self.rises) < _RISES:
            return None
        marks, count = self._marks()
        first, last = marks[0], marks[-1]
        span, total = self.steps[last] - self.steps[first], self.levels[last] - self.levels[first]
        gap = max(self.steps[b] - self.steps[a] for a, b in pairwise(self.rises[-count:]))
        is_active = self.length - self.steps[last] <= 3 * gap + (self.length - self.steps[self.end])
        if not is_active or span < min(self.length / 4, 384) or total <= self.slack:
            return None
        rates = self._rates(marks)
        spread = max(rates) / min(rates)
        is_clockwork = spread <= 1.02
        if not is_clockwork and (total <= self.threshold or min(rates) * span <= self.threshold / 2):
            return None
        estimate = total / span if spread <= 2 else median(rates)
        is_continuous = count > span / 2
        troughs = self._like_trough_rate() or (is_continuous and self._rate_of_troughs(estimate))
        exact = troughs or self._exact_rate(count, estimate)
        is_rough = exact is None and (self.noise > 0 or self.teeth >= _RISES)
        excess = exact or (is_rough and self._rate_of_minima(self.steps[first] / 2)) or estimate
        growing = Trend("growing", self.allowance + excess, gap, noise=self.noise, is_rough=is_rough)
        growing = replace(growing, period=self._period(self.rises[-count:]))
        is_smooth = is_continuous and rates == sorted(rates)  # a rise on every step, and ever faster
        if count >= _DENSE and all(later > 1.05 * rate for rate, later in pairwise(rates)):
            acceleration = (rates[-1] - rates[0]) / (0.75 * span)
            growing = replace(growing, per_step=self.allowance + rates[-1], acceleration=acceleration)
        # Descriptors and their kin are sampled so seldom that even a rise at each sample may be too few.
        is_unbroken = is_count and self.length >= MIN_STEPS and count >= max(8, 0.75 * (last - first + 1))
        if (
            is_clockwork
            or is_smooth
            or self._keeps_pace(rates, first, is_dense=count >= _DENSE or is_unbroken)
        ):
            return growing
        if self.length >= MIN_SLOWING_STEPS and self._gains_in_every_doubling():
            return replace(growing, is_slowing=True)
        return None

    def _like_trough_rate(self) -> float | None:
        """Return the rate of a saw whose last troughs come at like intervals, and each as much higher."""
        troughs = [i for _, i in self._saw[-_RISES:]]
        gaps = [self.steps[b] - self.steps[a] for a, b in pairwise(troughs)]
        if (
            len(gaps) < 2
            or max(gaps) > 1.02 * min(gaps)
            or self.length - self.steps[troughs[-1]] > 1.35 * gaps[0]
        ):
            return None
        gains = [self.values[b] - self.values[a] - self.allowance * gaps[0] for a, b in pairwise(troughs)]
        return sum(gains) / sum(gaps) if min(gains) > self.slack and max(gains) <= 1.02 * min(gains) else None

    def trough_growth(self) -> Trend | None:
        """Find what each epoch keeps, beneath all that it collects and frees."""
        if (rate := self._like_trough_rate()) is None:
            return None
        gap = self.steps[self._saw[-1][1]] - self.steps[self._saw[-2][1]]
        rising = Trend("growing", self.allowance + rate, gap, noise=self.noise)
        return rising if len(self._saw) > 3 else replace(rising, state="doubt", doubt=_TOO_SELDOM)

    def _period(self, rises: Sequence[int]) -> int | None:
        """Return the interval between these rises, if it is regular and longer than that between samples."""
        gaps = [self.steps[b] - self.steps[a] for a, b in pairwise(rises)]
        is_regular = max(gaps) <= 1.35 * min(gaps) and all(b - a > 1 for a, b in pairwise(rises))
        return round(median(gaps)) if is_regular else None

    def periodic_growth(self, last_value: float | None) -> Trend | None:
        """Find three or more like rises at like intervals, as from something that each epoch keeps."""
        # The newest rise counts too, though it has had no time to fall: it only has to match the others.
        gains = {i: b - a for i, (a, b) in enumerate(pairwise(self.levels), start=1) if b > a}
        least = max(max(gains.values(), default=0) / 4, self.threshold)
        rises = [i for i, gain in gains.items() if gain > least][-_RISES:]
        if len(rises) < 2 or (period := self._period(rises)) is None or period < LEAST_STEPS:
            return None
        first, *sizes = (gains[i] for i in rises)
        size, quiet = median(sizes), self.length - self.steps[rises[-1]]
        margin = 0.02 * size + self.threshold + 0.1 * self.allowance * period
        is_due = last_value is not None and quiet >= 0.8 * period
        is_confirmed = is_due and (last_value or 0) - self.values[-1] >= size - margin
        others = sum(gain for i, gain in gains.items() if i > rises[0] and i not in rises)
        # The first may also bring names that are bound then.
        is_alike = first >= size - margin and max(sizes) - min(sizes) <= margin and others <= size / 4
        if len(rises) + is_confirmed < 3 or not is_alike or quiet > 1.35 * period or size < 4 * margin:
            return None
        return Trend("growing", size / period + self.allowance, period, noise=self.noise, period=period)

    def _keeps_pace(self, rates: Sequence[float], first: int, *, is_dense: bool) -> bool:
        """Say whether uneven growth is as fast at the end as it was before."""
        ordered, half = sorted(rates), self._index(self.steps[first] / 2)
        earlier = self._rates([half, first])[0] if half < first else 0
        if not is_dense:  # a few rises must agree closely, or they are the tail of a filling cache
            return ordered[3] <= 1.15 * ordered[0] and ordered[0] >= 0.5 * earlier
        # Steady, but for one late allocation.
        if ordered[2] <= 1.02 * ordered[0] and ordered[3] > 2 * ordered[0]:
            return ordered[0] >= 0.5 * earlier
        return rates[-1] >= 0.8 * min(rates[:2]) and median(rates) >= 0.85 * earlier

    def _rate_of_minima(self, since: float) -> float:
        """Under noise, the median slope between block minima is steadier than that between two ends."""
        minima = [(self.steps[i], self.values[i]) for i in self._minima if self.steps[i] >= since]
        slopes = [(y - x) / (b - a) for (a, x), (b, y) in combinations(minima, 2)]
        return max(0, median(slopes) - self.allowance) if slopes else 0

    def _like_troughs(self) -> list[int]:
        """Where it fell behind its usual pace by just as much as it did last. A fast leak hides the drop."""
        moves = [(b - a, y - x) for (a, x), (b, y) in pairwise(zip(self.steps, self.values, strict=True))]
        pace = median(gain / span for span, gain in moves if span)
        lags = [round(pace * span - gain, 3) for span, gain in moves]
        least = max(max(lags) / 2, self.slack)
        dips = [i for i, lag in enumerate(lags) if lag >= least]
        return [i + 1 for i in dips if lags[i] == lags[dips[-1]]]

    def _rate_of_troughs(self, estimate: float) -> float | None:
        """What an epoch collects and then frees steepens the floor, but cancels from trough to trough."""
        troughs = [i for i in self._like_troughs() if self.steps[i] >= self.length / 4]
        if len(troughs) < 2 or self.steps[troughs[-1]] - self.steps[troughs[0]] < self.length / 8:
            return None
        (slope,) = self._rates([troughs[0], troughs[-1]])
        return slope if abs(slope - estimate) <= 0.3 * estimate else None

    def _exact_rate(self, count: int, estimate: float) -> float | None:
        """A temporary that is alive at one end would skew the estimate. Most pairs of rises agree exactly."""
        rises = self.rises[-count :: 1 + count // 24]
        slopes = Counter(round(self._rates(pair)[0], 6) for pair in combinations(rises, 2))
        slope, votes = slopes.most_common(1)[0]
        return slope if votes >= slopes.total() / 4 and abs(slope - estimate) <= 0.3 * estimate else None

    def _gains_in_every_doubling(self) -> bool:
        """Logarithmic growth gains as much in each doubling of the run. A filling cache gains less."""
        edges = [self.steps[self.end] / 2**k for k in range(5, -1, -1)]
        levels = [self.levels[max(0, bisect_right(self.steps, edge) - 1)] for edge in edges]
        gains = [later - earlier for earlier, later in pairwise(levels)]
        is_dense = sum(self.steps[i] > edges[-2] for i in self.rises) >= _DENSE
        gains = gains[-3:] if is_dense else gains
        return gains[-1] > self.threshold and all(0 < 0.75 * a <= b for a, b in pairwise(gains))

    def calm(self, is_count: bool, final: bool) -> Trend:
        """The series is not surely growing. Say whether it has surely stopped."""
        doubt = self._doubt(is_count, final)
        half = self._index(self.steps[self.end] / 2)
        rate = self._rates([half, self.end])[0] + self.allowance if half < self.end else 0
        return Trend("doubt" if doubt else "flat", rate, noise=self.noise, doubt=doubt)

    def _doubt(self, is_count: bool, final: bool) -> str:
        can_wait = not final and self.length < NOISY_STEPS
        if can_wait and (self.noise > self.slack or self.is_mid_tooth):
            return "swings too much to judge yet"
        if not final and 0 < self.teeth < _RISES and self.last_trough > self.length / 2:
            return "has just dropped, which would hide a leak"
        if self._has_regular_rises():
            return _TOO_SELDOM
        top = self.levels[self.end]
        # A few long teeth make much noise, yet their troughs can be compared exactly.
        threshold = self.slack if not final and 0 < self.teeth < _RISES + 2 else self.threshold
        rises = [i for i in self.rises if top - self.levels[i - 1] > threshold]
        if not rises:
            return ""
        last = self.steps[rises[-1]]
        quiet = self.length - last
        if quiet >= max(MIN_ADAPTIVE_STEPS, min(3 * last, last + 512)):
            return ""
        recent = [i for i in rises if self.steps[i] > self.length * 7 / 16]
        if not can_wait and not is_count and 0 < len(recent) <= 3 and threshold == self.threshold:
            # A high-water mark creeps up for ever, by less and less.
            gain = top - self.levels[recent[0] - 1]
            if len(rises) > len(recent) and gain < 0.05 * self.values[self.end]:
                return ""
        if final:
            has_stopped = quiet >= MIN_STEPS and quiet > 2.5 * self._recent_gap(rises)
            was_one_off = quiet >= MIN_ADAPTIVE_STEPS and len(recent) == 1 and not self._doubles(rises)
            was_one_off |= is_count and len(rises) == 1 and quiet >= MIN_STEPS  # a pool that starts late
            if not recent or has_stopped or was_one_off:
                return ""
        return f"was still rising at step {last:,}"

    def _doubles(self, rises: Sequence[int]) -> bool:
        """Say whether the last rise is in proportion to the one before, as with a doubling buffer."""
        rates = self._rates(rises[-3:])
        return len(rates) == 2 and max(rates) <= 2 * min(rates)

    def _has_regular_rises(self) -> bool:
        """Equal rises at equal intervals are no accident, however small beside the noise."""
        marks = self.rises[-3:]
        if len(marks) < 3 or self.levels[marks[-1]] - self.levels[marks[0]] <= self.slack:
            return False
        span = self.steps[marks[-1]] - self.steps[marks[0]]
        rates = self._rates(marks)
        is_active = self.length - self.steps[marks[-1]] <= 1.5 * span
        return span >= self.length / 4 and is_active and max(rates) <= 1.02 * min(rates)
