"""When the counters are read that cost too much for each step."""

import math
import random
import time

from memleak.capture.kinds import RESIDENT, kind_of

# The interval is this share of the steps so far, so the cost of these samples grows as log(steps).
_SAMPLES_PER_RUN = 24
_CALM_SAMPLES_PER_RUN = 8  # of a workload that may end at any step
_NEVER = 2**62
_CALM_SHARE = 0.005  # of the time, that they may take while no counter moves
# Of a fixed number of steps, so that a late leak does not lie between two samples and look like a one-off.
_LATE_SHARES = (1 / 2, 5 / 8, 3 / 4, 7 / 8, 31 / 32)
_NOISE_SHARE = 1 / 16  # of the total that a series may gain


class Schedule:
    """While no counter moves, samples are left out unless they cost next to nothing."""

    def __init__(self) -> None:
        self.latest = 0  # the step by which the next sample is taken
        self.affordable_at = math.inf  # the monotonic time from which that comes sooner
        self.moved_at = 0  # the last step at which some counter had
        self.may_end, self.steps = True, 0  # as the workload may, or as many as it will take
        self._usual, self._last, self._readings = 0, 0, dict[tuple[str, str], int]()
        self._glanced: tuple[int, dict[str, int]] = (0, {})
        self._jitter = random.Random(0)

    def is_due(self, step: int) -> bool:
        if time.monotonic() > self.affordable_at:
            self.latest, self.affordable_at = self._usual, math.inf
        return step >= self.latest

    def glance(self, step: int, levels: dict[str, int]) -> None:
        """Take up the few counters that a check of the headroom has read."""
        (before, earlier), self._glanced = self._glanced, (step, levels)
        names = {"rss": RESIDENT.name}
        if step > 0 and any(
            _has_moved(names.get(name, name), levels[name] - earlier[name], step - before) for name in earlier
        ):
            self.moved_at, self.latest = step, min(self.latest, self._usual)

    def note(self, step: int, readings: dict[tuple[str, str], int], seconds: float) -> None:
        """Take up a sample, which took so long."""
        gains = ((key[0], value - self._readings.get(key, value)) for key, value in readings.items())
        if self._last >= 0 and any(_has_moved(name, gain, step - self._last) for name, gain in gains):
            self.moved_at = step
        self._last, self._readings = step, readings
        # A fixed interval could beat against the workload's own period and show a slow climb.
        jitter = self._jitter.uniform(0.5, 1.5)
        self.latest = self._usual = max(0, step + max(1, round((1 + step / _SAMPLES_PER_RUN) * jitter)))
        self.affordable_at = math.inf
        if step > 2 * self.moved_at or not (self.may_end or self.moved_at):
            late = (math.ceil(share * self.steps) for share in _LATE_SHARES if share * self.steps > step)
            sparse = (
                step + round(jitter * step / _CALM_SAMPLES_PER_RUN) if self.may_end else next(late, _NEVER)
            )
            self.latest, self.affordable_at = (
                max(self._usual, sparse),
                time.monotonic() + seconds / _CALM_SHARE,
            )


def _has_moved(name: str, gain: int, steps: int) -> bool:
    kind = kind_of(name)
    return (
        kind.resource is not None
        and abs(gain) > kind.limit.per_step * steps + _NOISE_SHARE * kind.limit.total
    )
