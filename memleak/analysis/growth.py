"""Turns the series of a run into suspects: one for each cause, not one for each symptom."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from memleak.analysis import heaps
from memleak.analysis.trend import Trend, assess, assess_total
from memleak.model.results import Kind, Resource, Series
from memleak.model.units import format_exact_bytes
from memleak.settings import Settings

KIB, MIB = 1024, 1024**2
HEAPS = ("python", "native")
# Steady growth is convicted here, which gives windows and caches time to fill.
PATIENCE = 1024
# For noisy series, and for native caches: oneDNN alone keeps 1,024 kernels, one for each shape it meets.
LONG_PATIENCE = 4096
SLOWING_PATIENCE = 8192
_LONGEST_TRACED_PERIOD = 64
FRAGMENTATION_HINT = "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad inputs to fewer shapes."
_Key = tuple[str, str]  # the name and the device of a series


@dataclass(frozen=True)
class Rule:
    """How the series of one name is judged."""

    kind: Kind
    resource: Resource
    subject: str
    allowance: float = 0  # growth per step that is no leak
    slack: float = 0  # a total that is no leak
    patience: int = PATIENCE
    must_settle: bool = True  # doubt about it stands in the way of a pass


RULES = {
    "tensor": Rule("growth", "tensor", "Tensor memory on {device}"),
    "pinned": Rule("growth", "tensor", "Pinned host memory"),
    "collected": Rule("cycle", "tensor", "Tensor memory in reference cycles on {device}", must_settle=False),
    # A logged number takes 32 bytes, and a few of those a step are ordinary. A kept function takes 160.
    "python": Rule("growth", "python", "Memory in Python objects", allowance=128, slack=KIB),
    # One autograd node takes about 500 bytes. malloc's own caches move the total by a few KiB.
    "native": Rule("growth", "native", "The native heap", 256, 16 * KIB, LONG_PATIENCE),
    "shared": Rule("growth", "native", "Shared memory"),
    # The interpreter's own objects, and the holes in the heap that a child fills, come to less than this.
    "copied": Rule("growth", "copied", "Memory that is copied from the parent", slack=32 * MIB),
    # Of a child that records nothing, as /proc shows it. Its allocator's caches are part of it.
    "private": Rule("growth", "native", "Private memory", 4 * KIB, 16 * MIB),
    "fd": Rule("growth", "fd", "The number of open descriptors"),
    "thread": Rule("growth", "thread", "The number of threads"),
    "process": Rule("growth", "process", "The number of child processes"),
    # A loss history adds 9 bytes a value, and zip records are padded to 64.
    "checkpoint": Rule("growth", "checkpoint", "The checkpoint {device}", allowance=32, slack=256),
    # The driver hands out 2 MiB pages, and loads kernels whenever they are first used.
    "driver": Rule(
        "growth", "native", "Memory on {device} outside torch's allocator", 0, 4 * MIB, must_settle=False
    ),
    "managed": Rule("growth", "native", "Managed memory on {device}"),
    "private_pool": Rule("growth", "tensor", "Memory in private pools on {device}"),
    "stranded": Rule("fragmentation", "tensor", "Reserved but unused memory on {device}", must_settle=False),
    "inactive_split": Rule(
        "fragmentation", "tensor", "Memory in unusable gaps on {device}", must_settle=False
    ),
}
# The heap that comes with one kept thing: its Python object, its graph, its buffers.
_HEAP_PER_KEPT: dict[str, float] = {"blocks": 64 * KIB, "fd": 16 * KIB, "thread": 64 * KIB, "process": MIB}
_HEAP_PER_KEPT["private_pool"] = 64 * KIB / (2 * MIB)  # for each byte, since a pool has 2 MiB or more
_HEAP_PER_BARE_TENSOR = 2 * KIB  # its Python object, its two C++ objects and their padding take about 600 B
# Growth of each key is a symptom when one of its values grows too.
_SYMPTOM_OF = {
    "thread": ("process",),
    "fd": ("process",),
    "shared": ("process", "fd", "pinned"),
    "private_pool": ("tensor",),
    "stranded": ("tensor",),
    "inactive_split": ("tensor", "stranded"),
}


@dataclass(frozen=True)
class Suspect:
    """A series that grows, or may."""

    name: str
    device: str
    trend: Trend
    blocks_per_step: float = 0
    is_count_flat: bool = False  # the number of tensors surely does not grow
    python_per_step: float = 0  # the part of heap growth that lies in Python's own pools
    heap_per_step: float = 0  # what grows along with these tensors
    is_plain: bool | None = None  # a count of the other objects says that Python data grows; None without one

    @property
    def rule(self) -> Rule:
        return RULES[self.name]

    @property
    def key(self) -> str:
        """Its name in a capture's evidence. The two heaps have one, whichever of them leads."""
        return f"{'native' if self.name == 'python' else self.name} {self.device}"

    @property
    def subject(self) -> str:
        return self.rule.subject.format(device=self.device)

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
        return self.name in HEAPS and (self.trend.period or 0) > _LONGEST_TRACED_PERIOD

    @property
    def is_rate_rough(self) -> bool:
        """Swings blur the total, so the rate of the growing sites is the better one."""
        return self.name == "tensor" and self.trend.is_rough

    @property
    def patience(self) -> int:
        if self.trend.is_slowing:
            return SLOWING_PATIENCE
        may_be_wandering = self.trend.is_rough and not self.blocks_per_step
        return LONG_PATIENCE if may_be_wandering else self.rule.patience

    def tolerated_rate(self, tolerate: Mapping[str, float]) -> float:
        if self.name in HEAPS:  # which of the three it is shows only in the diagnosis
            return max(tolerate.get(resource, 0) for resource in (*HEAPS, "graph"))
        return tolerate.get("cycle" if self.rule.kind == "cycle" else self.rule.resource, 0)


def describe_rate(resource: str, per_step: float) -> str:
    if resource in ("fd", "thread", "process"):
        is_rare = 0 < per_step < 0.75
        return f"1 every {1 / per_step:.3g} steps" if is_rare else f"{per_step:.3g} per step"
    return f"{format_exact_bytes(per_step)} per step"


def find_suspects(
    all_series: Sequence[Series],
    settings: Settings,
    *,
    final: bool,
    last_bytes: Mapping[str, int] = {},
    slacks: Mapping[str, float] = {},
) -> tuple[list[Suspect], list[str]]:
    """Return what grows or may grow, and notes on the growth that is not held against the workload.

    `slacks` replaces the slack of the rules with those names.
    """
    series = {(one.name, one.device): _measured_part(one) for one in all_series}
    everything = [_suspect(series, key, 0, final, last_bytes, slacks) for key in series if key[0] in RULES]
    suspects, notes, standing, accepted = list[Suspect](), list[str](), list[Suspect](), list[Suspect]()
    # What the user has accepted goes first, or it would pass for the cause of growth that they have not.
    for suspect in everything:
        key, tolerated = (suspect.name, suspect.device), suspect.tolerated_rate(settings.tolerate)
        if suspect.trend.state == "flat":
            notes += _noise_note(suspect, series[key])
            continue
        trend = (
            _suspect(series, key, tolerated, final, last_bytes, slacks).trend if tolerated else suspect.trend
        )
        if trend.state == "flat":
            rate = describe_rate(suspect.rule.resource, suspect.trend.per_step)
            notes.append(f"{suspect.subject} grows by {rate}, which is tolerated.")
            accepted += [suspect] * suspect.is_growing
        else:
            standing.append(replace(suspect, trend=trend))
    growing = [suspect for suspect in standing if suspect.is_growing]
    for suspect in standing:
        if _is_symptom(suspect, growing, accepted):
            if suspect.is_growing and suspect.name not in HEAPS:
                rate = describe_rate(suspect.rule.resource, suspect.trend.per_step)
                notes.append(f"{suspect.subject} also grows, by {rate}, most likely from the same cause.")
            continue
        is_excused = not settings.strict and _has_settled_enough(series[suspect.name, suspect.device], final)
        if suspect.name == "tensor":
            suspect = replace(
                suspect, heap_per_step=sum(s.trend.per_step for s in growing if s.name in HEAPS)
            )
        if suspect.is_growing or (suspect.rule.must_settle and not is_excused):
            suspects.append(suspect)
    return _merge_heaps(suspects, everything), notes


def _has_settled_enough(series: Series, final: bool) -> bool:
    is_due = series.name in HEAPS and (final or series.steps[-1] >= LONG_PATIENCE)
    return is_due and heaps.has_settled_enough(series)


def smallest_rates(
    all_series: Sequence[Series], slacks: Mapping[str, float], suspects: Sequence[Suspect]
) -> dict[str, float]:
    """Return by resource about the least growth per step that these samples would have shown."""
    rates: dict[str, float] = {}
    for one in (_measured_part(one) for one in all_series if one.name in ("tensor", *HEAPS)):
        rule = RULES[one.name]
        if one.steps and one.steps[-1]:
            slack = slacks.get(one.name, rule.slack)
            noise = assess(one.steps, one.values, allowance=rule.allowance, slack=slack, final=True).noise
            shown = [s.trend.per_step for s in suspects if s.is_growing and s.name == one.name in HEAPS]
            unexplained = 2 if one.name not in HEAPS else 0 if shown else heaps.late_gain(one)
            rate = float(f"{rule.allowance + 2 * max(slack + 2 * noise, unexplained) / one.steps[-1]:.2g}")
            rates[one.name] = max(rates.get(one.name, 0), min([rate, *map(int, shown)]))
    return rates


def _measured_part(series: Series) -> Series:
    start = bisect_left(series.steps, 0)
    return replace(series, steps=series.steps[start:], values=series.values[start:])


def _suspect(
    series: Mapping[_Key, Series],
    key: _Key,
    tolerated: float,
    final: bool,
    last_bytes: Mapping[str, int],
    slacks: Mapping[str, float],
) -> Suspect:
    one, rule = series[key], RULES[key[0]]
    allowance, slack, is_count = (
        max(rule.allowance, tolerated),
        slacks.get(one.name, rule.slack),
        one.unit == "count",
    )
    if one.name == "copied":
        return Suspect(*key, assess_total(one.steps, one.values, allowance=allowance, slack=slack))
    last = last_bytes.get(one.device) if one.name == "tensor" else None
    trend = assess(
        one.steps,
        one.values,
        allowance=allowance,
        slack=slack,
        is_count=is_count,
        final=final,
        last_value=last,
    )
    if one.name in HEAPS:
        counts = series.get(("not_plain", one.device)) if one.name == "python" else None
        return _heap_suspect(one, counts, trend, allowance, slack)
    blocks = series.get(("blocks", one.device)) if one.name == "tensor" else None
    if blocks is None or (tolerated and not trend.noise):
        return Suspect(*key, trend)
    counted = assess(blocks.steps, blocks.values, is_count=True, final=final)
    if counted.state == "growing":
        if trend.state != "growing":
            trend = replace(counted, per_step=trend.per_step, noise=trend.noise, is_rough=True)
        return Suspect(*key, trend, counted.per_step)
    if counted.state == "doubt" and trend.state == "flat":
        return Suspect(*key, replace(counted, per_step=trend.per_step))
    return Suspect(*key, trend, is_count_flat=counted.state == "flat")


def _heap_suspect(
    heap: Series, counts: Series | None, trend: Trend, allowance: float, slack: float
) -> Suspect:
    is_plain = heaps.is_plain(heap, counts)
    if trend.state != "growing" and heap.steps:
        counted = counts and is_plain is False and heaps.counted_growth(heap, counts, allowance)
        trend = counted or heaps.steady_growth(heap, allowance, slack) or trend
    return Suspect(heap.name, heap.device, trend, is_plain=is_plain)


def _is_symptom(suspect: Suspect, standing: Sequence[Suspect], accepted: Sequence[Suspect]) -> bool:
    """Accepted tensors explain only the heap that they need themselves, since nobody will look at them."""
    growing = [*standing, *accepted]
    if suspect.name in HEAPS:
        explained = sum(cause.blocks_per_step for cause in standing) * _HEAP_PER_KEPT["blocks"]
        explained += sum(cause.blocks_per_step for cause in accepted) * _HEAP_PER_BARE_TENSOR
        explained += sum(cause.trend.per_step * _HEAP_PER_KEPT.get(cause.name, 0) for cause in growing)
        # jemalloc and tcmalloc round a block up by as much as a quarter.
        explained += sum(cause.trend.per_step for cause in growing if cause.key == "tensor cpu") / 4
        return explained > 0 and suspect.trend.per_step <= explained
    if suspect.name == "copied":  # new memory first fills the inherited heap's holes
        others = (cause.trend.per_step for cause in growing if cause.name in ("tensor", "python", "native"))
        return suspect.trend.per_step <= 2 * sum(others)
    causes = _SYMPTOM_OF.get(suspect.name, ())
    return any(cause.name in causes and cause.device == suspect.device for cause in growing)


def _merge_heaps(suspects: list[Suspect], everything: Sequence[Suspect]) -> list[Suspect]:
    """A Python container keeps its small items in one heap and its table in the other."""
    both = [suspect for suspect in suspects if suspect.name in HEAPS]
    leader = next((suspect for suspect in both if suspect.is_growing), None)
    if leader is None:
        return suspects
    rates = {s.name: s.trend.per_step for s in everything if s.key == leader.key and s.is_growing}
    rates[leader.name] = leader.trend.per_step
    trend = replace(leader.trend, per_step=sum(rates.values()))
    is_plain = next((suspect.is_plain for suspect in everything if suspect.name == "python"), None)
    merged = replace(leader, trend=trend, python_per_step=rates.get("python", 0), is_plain=is_plain)
    return [*(suspect for suspect in suspects if suspect not in both), merged]


def _noise_note(suspect: Suspect, series: Series) -> Iterator[str]:
    if suspect.name == "tensor" and suspect.trend.noise:
        hidden = describe_rate("tensor", round(4 * suspect.trend.noise / series.steps[-1]))
        caveat = f"growth that comes seldom, or lengthens one tensor, would not show below about {hidden}"
        yield f"{suspect.subject} swings from step to step, so {caveat}."
