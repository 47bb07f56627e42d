"""How a run's steps compare: when its peak rose, and when a step was unlike all before it."""

from typing import TYPE_CHECKING

from memleak.capture.fit_runs import Length

if TYPE_CHECKING:
    from memleak.agent.session import Session

_MOST_KINDS = 64  # of step, that are remembered
_ALIKE = 0.01  # steps whose bytes differ by less, as when one of them logs, are of one kind
_STEPS_AFTER = 2  # in which the allocator's blocks settle after a change


class History:
    """Its steps count from 1, with the warm-up, and go on when another thing is counted as a step."""

    def __init__(self, short_steps: int) -> None:
        self.steps = self.highest = 0
        self.taken = 0  # of the kind that is counted now, which is how a report numbers them
        self.full_at: int | None = None  # the step that exceeded the room or the limit
        self.rises: list[int] = []  # the latest two steps that raised the peak, after the warm-up
        self.sizes: set[tuple[int, int]] = set()
        self.has_hurried = False  # a trainer was told to end early, so the steps since have no fixed numbers
        self._kinds: list[tuple[int, int]] = []
        self._totals: dict[str, tuple[int, int]] = {}
        self._noted_peak = 0
        self._enough: Length | int = Length.SHORT
        self._short_steps, self._generation = short_steps, 0

    @property
    def counted(self) -> str:
        return f"{self.taken:,} step{'s' * (self.taken != 1)}"

    @property
    def is_rising(self) -> bool:
        """One record in the second half is what batches of random sizes give. Two are more than that."""
        return self.rises[-1:] == [self.steps] or sum(2 * step > self.steps for step in self.rises) > 1

    @property
    def is_level(self) -> bool:
        return self.steps >= 2 * max(self.rises, default=0)

    def add_step(self, session: "Session") -> None:
        self.steps, self.taken = self.steps + 1, session.status.progress.taken
        size, peak = self._read(session)
        if session.status.progress.generation != self._generation:  # a short run may never get here
            self._generation = session.status.progress.generation
            self._note_change(self.steps + self._short_steps * (self.steps > self._short_steps))
        if session.sampler.step > 0 and peak > self.highest:
            if peak > (1 + _ALIKE) * self._noted_peak:
                self._noted_peak = peak
                self._note_change(self.steps)
            self.highest, self.rises = peak, [*self.rises[-1:], self.steps]
        is_known = any(_are_alike(size, one) and _are_alike(peak, other) for one, other in self._kinds)
        if not is_known and len(self._kinds) < _MOST_KINDS:
            self._kinds.append((size, peak))
            self._note_change(self.steps)

    def add_rest(self, session: "Session") -> None:
        """Take up what came after the last step."""
        _, peak = self._read(session)
        if peak - session.sampler.usage[session.judged_device()].live > _ALIKE * self.highest:
            self._enough = Length.LONG
        self.highest = max(self.highest, peak)

    def _read(self, session: "Session") -> tuple[int, int]:
        """Return the bytes that were allocated since the last reading, and their peak."""
        usage = session.sampler.usage[device := session.judged_device()]
        before = self._totals.get(device, (0, 0))
        now = self._totals[device] = (
            usage.probe.freed_bytes() + usage.level()[1],
            usage.probe.allocations() or 0,
        )
        if len(self.sizes) < _MOST_KINDS:
            self.sizes.add((now[0] - before[0], now[1] - before[1]))
        return now[0] - before[0], usage.last_peak

    def _note_change(self, step: int) -> None:
        if step > self._short_steps and self._enough is not Length.LONG:
            earlier = self._enough if isinstance(self._enough, int) else 0
            self._enough = Length.LONG if self.has_hurried else max(earlier, step + _STEPS_AFTER)

    def enough(self) -> Length | int:
        """Return the length of a run that would see all of this one's memory."""
        self._note_change(self.full_at or 0)
        return self._enough


def _are_alike(one: int, other: int) -> bool:
    return abs(one - other) <= _ALIKE * max(one, other)
