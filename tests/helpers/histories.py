"""Made-up programs as histories of blocks, run under the real reviewer and judged by the real verdict."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from captures import capture_of

from memleak.analysis.review import Reviewer
from memleak.analysis.verdict import judge
from memleak.capture.records import Role, Stop
from memleak.settings import Settings

WARMUP = Settings().warmup
FOR_EVER = 10**9


@dataclass(frozen=True)
class Part:
    """Something that makes a block every so many steps."""

    size: int
    period: int = 1
    start: int = 1 - WARMUP
    stop: int = FOR_EVER
    lifetime: int = FOR_EVER  # in steps
    epoch: int | None = None  # all its blocks go whenever so many steps have passed
    freed_at: int = FOR_EVER
    size_jitter: float = 0
    period_jitter: float = 0
    widening: float = 0  # by how much each block is larger than the last, as a share of the first
    is_one_tensor: bool = False  # each block is joined to the last by cat

    @property
    def is_leak(self):
        return self.lifetime == FOR_EVER and self.epoch is None

    def blocks(self, last, rng):
        """Yield the birth, the death and the size of each."""
        step, made = self.start, 0
        while step <= min(last, self.stop):
            size = self.size * (1 + self.widening * made) * (1 + self.size_jitter * rng.uniform(-1, 1))
            end = (step // self.epoch + 1) * self.epoch if self.epoch else FOR_EVER
            yield step, min(step + self.lifetime, end, self.freed_at), max(1, round(size))
            step += max(1, round(self.period * (1 + self.period_jitter * rng.uniform(-1, 1))))
            made += 1


@dataclass(frozen=True)
class Program:
    parts: tuple[Part, ...]
    steps: int  # at most, if memleak takes them
    role: Role = Role.SCRIPT
    weights: int = 4096
    seed: int = 0
    settings: Settings = field(default_factory=Settings)

    def with_parts(self, *parts, **changes):
        return replace(self, parts=self.parts + parts, **changes)


class Allocator:
    """Keeps the counters that a probe keeps, and the truth beside them."""

    def __init__(self, program):
        self.live, self.blocks, self.turnover, self.joined = program.weights, 1, 0, 0
        self.by_birth, self.leaked = Counter({-WARMUP: 1}), Counter()
        self._births, self._deaths = defaultdict(list), defaultdict(list)
        for number, part in enumerate(program.parts):
            blocks = list(part.blocks(program.steps, random.Random(f"{program.seed} {number}")))
            self.leaked.update(
                {born: size for born, died, size in blocks if part.is_leak and died > program.steps}
            )
            total = 0
            for (born, died, size), following in zip(blocks, [*blocks[1:], None], strict=False):
                if part.is_one_tensor:
                    size, is_replaced = total + size, following and following[0] < died
                    died, total = (following[0], size) if is_replaced else (died, 0)
                if died > born:
                    self._births[born].append((size, part.is_one_tensor))
                    self._deaths[died].append((size, part.is_one_tensor, born))

    def step(self, step):
        for size, is_joined in self._births.pop(step, ()):
            self.live, self.blocks, self.joined = (
                self.live + size,
                self.blocks + 1,
                self.joined + size * is_joined,
            )
            self.by_birth[step] += 1
        for size, is_joined, born in self._deaths.pop(step, ()):
            self.live, self.blocks, self.joined = (
                self.live - size,
                self.blocks - 1,
                self.joined - size * is_joined,
            )
            self.by_birth[born] -= 1
            if not self.by_birth[born]:
                del self.by_birth[born]
                self.turnover += step - born


def measure(program):
    """Return the result, and the bytes that truly leaked in a step of the second half."""
    capture = capture_of(-1, settings=program.settings, role=program.role)
    status, reviewer, allocator = capture.status, Reviewer(), Allocator(program)
    status.progress.may_end = program.role.runs_by_itself
    names = ("tensor", "blocks", "generations", "turnover", "oldest", "carried")
    *columns, oldest, carried = (capture.column(name, "cpu", 4096) for name in names)
    next_check, is_followed = 0, False
    for step in range(-WARMUP, program.steps + 1):
        allocator.step(step)
        values = (allocator.live, allocator.blocks, len(allocator.by_birth), allocator.turnover)
        for column, value in zip(columns, values, strict=True):
            column.add(step, value)
        if step % (1 + max(0, step) // 24) == 0:
            oldest.add(
                step, step + 1 - min((born for born in allocator.by_birth if born > 0), default=step + 1)
            )
        if is_followed:
            carried.add(step, program.weights + allocator.joined)
        while step >= next_check and not status.stop:
            capture.beat(step)
            status.progress.taken = step + WARMUP
            instruction = reviewer.instruct(capture.recording())
            status.stop, status.progress.reviewed_at = instruction.stop, instruction.reviewed_at
            status.diagnoses.examined_at |= {suspect.key: step for suspect in instruction.diagnose}
            if instruction.follow and not is_followed:
                carried.clear()
            next_check, is_followed = step + instruction.wait, bool(instruction.follow)
        if status.stop:
            break
    capture.beat(step)
    status.stop = status.stop or Stop.ENDED
    late = sum(size for born, size in allocator.leaked.items() if step // 2 < born <= step)
    return judge(capture.recording()), late / (step - step // 2)
