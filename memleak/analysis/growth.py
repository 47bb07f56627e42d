"""Finds the series of a run that grow, or may. Whether that is held against the workload comes later."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median

from memleak.analysis.ages import Survival, Tensors, assess_tensors, between
from memleak.analysis.trend import Run, Trend, assess, assess_total
from memleak.capture import kinds
from memleak.capture.file import Recording
from memleak.capture.kinds import KIB, LONG_PATIENCE, Method, SeriesKind, kind_of
from memleak.model.results import COUNTED_RESOURCES, Series
from memleak.model.units import format_exact_bytes

SLOWING_PATIENCE = 8192
_SHORTEST_WINDOW, _LONGEST_WINDOW = 16, 64  # steps of tracing
# torch keeps about 1 KiB for each NCCL collective until its watchdog wakes, ten times a second.
_NCCL_BACKLOG_BYTES = 256 * KIB
_FUNCTION_BYTES = 160  # the least that an object takes which is not plain data
_LOG_SHARE = 1 / 4  # of a heap's gain, that such objects may take in a log
_FEWEST_COUNTS = 3  # samples, that tell a pile of them from a one-off
_Table = Mapping[tuple[SeriesKind, str], Series]


@dataclass(frozen=True)
class Suspect:
    """A series that grows, or may."""

    name: str
    device: str
    trend: Trend
    blocks_per_step: float = 0
    is_afresh: bool = False  # its bytes rise, but nothing old stays
    python_per_step: float = 0  # the part of heap growth that lies in Python's own pools
    heap_per_step: float = 0  # what grows along with these tensors
    is_plain: bool | None = None  # a count of the other objects says that Python data grows; None without one

    @property
    def kind(self) -> SeriesKind:
        return kind_of(self.name)

    @property
    def key(self) -> str:
        return evidence_key(self.kind, self.device)

    @property
    def subject(self) -> str:
        return self.kind.subject.format(device=self.device)

    @property
    def is_growing(self) -> bool:
        return self.trend.state == "growing"

    @property
    def is_rising(self) -> bool:
        """Whether it grows, or has risen at intervals too few times to be sure."""
        return self.is_growing or self.trend.gap > 1

    @property
    def is_seldom(self) -> bool:
        """Whether a heap rises at intervals that are longer than a window of tracing."""
        is_notable = self.is_growing or self.trend.per_step >= kinds.PLAIN_RATE
        is_uneven = not self.is_growing and self.trend.gap > _SHORTEST_WINDOW
        return self.kind.is_heap and is_notable and (is_uneven or (self.trend.period or 0) > _LONGEST_WINDOW)

    @property
    def patience(self) -> int:
        if self.trend.is_slowing:
            return SLOWING_PATIENCE
        may_be_wandering = self.trend.is_rough and not self.blocks_per_step
        return LONG_PATIENCE if may_be_wandering else self.kind.patience


@dataclass
class Found:
    suspects: list[Suspect] = field(default_factory=list)
    bounds: dict[str, float] = field(default_factory=dict)  # by resource, of those that a pass covers
    resized: list[str] = field(default_factory=list)  # devices on which the origins of blocks matter


def evidence_key(kind: SeriesKind, device: str) -> str:
    """The two heaps have one, whichever of them leads."""
    return f"{kinds.NATIVE.name if kind.is_heap else kind.name} {device}"


def describe_rate(resource: str | None, per_step: float) -> str:
    if resource in COUNTED_RESOURCES:
        is_rare = 0 < per_step < 0.75
        return f"1 every {1 / per_step:.3g} steps" if is_rare else f"{per_step:.3g} per step"
    return f"{format_exact_bytes(per_step)} per step"


def find_growth(recording: Recording, run: Run, first: int, last: int) -> Found:
    """Judge the samples of these steps."""
    parts = (between(one, first, last) for one in recording.series)
    table = {(kind_of(one.name), one.device): one for one in parts if one.steps}
    found, heaps = Found(), list[Suspect]()
    for (kind, device), series in table.items():
        if kind.resource is None or (not kind.is_covered and min(series.values) == max(series.values)):
            continue
        if kind.is_heap:
            heaps.append(suspect := _heap(series, table, recording, run))
        else:
            after = recording.status.remains.last_bytes.get(device, 0) if kind is kinds.TENSOR else 0
            survival = _other(series, table, run, after)
            suspect = Suspect(kind.name, device, survival.trend, survival.blocks_per_step, survival.is_afresh)
            found.suspects.append(suspect)
            found.resized += [device] * (survival.needs_origins and kind is kinds.TENSOR)
        if kind.is_covered and suspect.trend.bound:
            found.bounds[kind.resource] = max(found.bounds.get(kind.resource, 0), suspect.trend.bound)
    everything = [*found.suspects, *_merged(heaps)]
    found.suspects = [
        s for s in everything if s.is_growing or (s.trend.state == "doubt" and s.kind.must_settle)
    ]
    return found


def _other(series: Series, table: _Table, run: Run, after: int) -> Survival:
    kind, device = kind_of(series.name), series.device
    if kind.method is Method.COPIES:
        return Survival(assess_total(series.steps, series.values, kind.limit))
    if not (kind.counted_by and (blocks := table.get((kind.counted_by, device)))):
        return Survival(assess(series.steps, series.values, run, kind.limit))
    if kind is kinds.PINNED:  # its allocator only counts, but no operator makes a pinned copy of a block
        return assess_tensors(
            Tensors(series, blocks, blocks, carried=replace(series, values=[0] * len(series.steps))), run
        )
    ages = (
        table.get((one, device)) for one in (kinds.GENERATIONS, kinds.TURNOVER, kinds.OLDEST, kinds.CARRIED)
    )
    return assess_tensors(Tensors(series, blocks, *ages), run, after)


def _heap(heap: Series, table: _Table, recording: Recording, run: Run) -> Suspect:
    kind, plan = kind_of(heap.name), recording.plan
    uses_nccl = plan.rank is not None and (recording.status.facts.device or "").startswith("cuda")
    limit = (
        kind.limit._replace(total=_NCCL_BACKLOG_BYTES) if uses_nccl and kind is kinds.NATIVE else kind.limit
    )
    trend, is_plain = assess(heap.steps, heap.values, run, limit), None
    late = between(heap, heap.steps[-1] / 2, heap.steps[-1])
    rates = [
        (y - x) / max(1, b - a) for (a, x), (b, y) in pairwise(zip(late.steps, late.values, strict=True))
    ] or [0]
    rate = median(rates)
    counts = table.get((kind.counted_by, heap.device)) if kind.counted_by else None
    if counts and len(counts.steps) >= _FEWEST_COUNTS and 2 * counts.steps[-1] >= heap.steps[-1]:
        # A few hundred bytes a step hide in a heap's noise, but a count of objects has none.
        counted = assess(counts.steps, counts.values, run)
        is_plain = counted.state != "growing" or _FUNCTION_BYTES * counted.per_step <= _LOG_SHARE * rate
        if not is_plain and trend.state != "growing" and rate > limit.per_step:
            trend = replace(counted, per_step=rate, bound=trend.bound)
    has_just_fallen = (
        len(late.steps) < _FEWEST_COUNTS and min(heap.values[-2:]) < heap.values[-2:][0] - limit.total
    )
    if has_just_fallen and trend.state == "flat" and run is Run.GOES_ON:
        trend = trend.doubted("fell between two distant samples, which would hide a leak")
    is_due = run is not Run.GOES_ON or heap.steps[-1] >= LONG_PATIENCE
    if trend.state == "doubt" and kind.unsettled and is_due and not plan.settings.strict:
        is_unbroken = min(rates) > 0 and rate >= kind.unsettled.per_step  # however little that has come to
        wider = kind.unsettled._replace(total=0 if is_unbroken else max(limit.total, kind.unsettled.total))
        if assess(heap.steps, heap.values, run, wider).state == "flat":
            trend = replace(trend, state="flat")
    return Suspect(kind.name, heap.device, trend, is_plain=is_plain)


def _merged(heaps: list[Suspect]) -> list[Suspect]:
    """A Python container keeps its small items in one heap and its table in the other."""
    if not (growing := [heap for heap in heaps if heap.is_growing]):
        return heaps
    python = next((heap for heap in heaps if heap.kind is kinds.PYTHON), None)
    own = python.trend.per_step if python and python.is_growing else 0
    trend = replace(growing[0].trend, per_step=sum(heap.trend.per_step for heap in growing))
    return [
        replace(growing[0], trend=trend, python_per_step=own, is_plain=python.is_plain if python else None)
    ]
