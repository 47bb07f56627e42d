"""What a run produces: plain frozen data, whose field names are those of the JSON form."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Literal, get_args

from memleak.model.breakdown import CATEGORY_METRICS, HOST_PEAK, Breakdown, Level
from memleak.model.history import History
from memleak.model.remedies import Remedy, RemedyPlan
from memleak.model.site import Site
from memleak.system.errors import CheckFailed

SCHEMA = 1

Verdict = Literal["pass", "fail", "inconclusive", "error", "skipped"]
Kind = Literal["growth", "cycle", "limit", "checkpoint_bloat", "fragmentation", "regression", "out_of_memory"]
Reason = Literal["leak", "too_large", "large_input", "fragmentation"]
Resource = Literal[
    "tensor", "graph", "python", "native", "resident", "fd", "thread", "process", "checkpoint", "copied"
]
Values = Literal["exact", "partial", "unknown-read"]
KINDS: tuple[str, ...] = get_args(Kind)
RESOURCES: tuple[str, ...] = get_args(Resource)
COUNTED_RESOURCES = ("fd", "thread", "process")  # the others are measured in bytes
UNDECIDED: Verdict = "inconclusive"  # the verdict of a draft, until `decide` has seen it
PEAK_METRICS = ("peak_bytes", "step_peak_bytes", "setup_peak_bytes", "resident_bytes")
ALLOCATOR_METRICS = ("reserved_bytes", "allocated_bytes", "inactive_split_bytes", "workspace_bytes")
FORESEEABLE_STEPS = 10**8  # no job takes more, so a later date for running out of memory is not shown
RETAINED = "retained_bytes"
HOLDERS = "holders"  # the name of the result that `memleak.holders` returns
_OTHER_METRICS = ("managed_bytes", "private_pool_bytes", "file_bytes", "tensor_bytes", "wasted_bytes")
TENSOR_METRICS = (*CATEGORY_METRICS, *PEAK_METRICS, HOST_PEAK)
BUILT_IN_METRICS = (*TENSOR_METRICS, RETAINED, *ALLOCATOR_METRICS, *_OTHER_METRICS)


@dataclass(frozen=True)
class Finding:
    """One reason why a result fails."""

    kind: Kind
    message: str
    resource: Resource | None = None
    device: str | None = None
    per_step: float | None = None
    sites: list[Site] = field(default_factory=list)
    retainers: list[str] = field(default_factory=list)
    hint: str | None = None
    steps_until_full: int | None = None
    metric: str | None = None
    value: float | None = None
    limit: float | None = None
    process: str | None = None  # the child in which it was found
    phase: str | None = None  # the evaluation in which it was found
    period: int | None = None  # in steps, of growth that comes at intervals
    sites_show_change: bool = False  # their bytes are what a regression added, and not all that they hold
    sites_steps: int | None = None  # in which they gained their bytes, if that is only part of the run
    retainers_step: int | None = None  # of their counts, if that is well before the end
    moved_with: list[str] = field(default_factory=list)  # the other metrics that a regression has raised
    cause: Reason | None = None  # for which memory ran out

    def matches(self, expectation: str) -> bool:
        """Say whether this is what `growth`, `growth:tensor` or `limit:peak_bytes` asks for."""
        kind, _, detail = expectation.partition(":")
        return kind == self.kind and detail in ("", self.metric, self.resource, self.cause)


@dataclass(frozen=True)
class Series:
    """Samples of one counter. Measured steps count from 1, so warm-up steps are 0 and below."""

    name: str  # tensor, blocks, collected, reserved, python, native, shared, rss, fd, thread, ...
    device: str  # "host" for counters of the process
    unit: Literal["bytes", "count"]
    steps: list[int]
    values: list[int]
    process: str | None = None  # of a child that has a finding
    phase: str | None = None  # of an evaluation that has one


@dataclass(frozen=True)
class Holder:
    """A name, and the tensor bytes that it keeps alive."""

    path: str
    bytes: int


@dataclass(frozen=True)
class Coverage:
    """How much a measurement looked at."""

    steps: int  # with those of a final evaluation
    seconds: float
    processes: int
    smallest_rates: dict[str, float]  # by resource: what stays grew by less in a step, in the second half
    is_cut_short: bool  # by the time limit


@dataclass(frozen=True)
class Table:
    """Supporting detail, such as a checkpoint's bytes by key. Columns named `*_bytes` hold sizes."""

    title: str
    columns: list[str]
    rows: list[list[str | int]]


@dataclass(frozen=True)
class Result:
    """The verdict on one workload, rank, test or checkpoint, with its evidence."""

    name: str
    verdict: Verdict
    expected: list[str] = field(default_factory=list)
    ok: bool = False
    device: str | None = None
    rank: int | None = None
    steps: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    reason: str | None = None  # why there is no verdict, or why the run ended early
    traceback: str | None = None
    bad_input: bool = False  # the error is in what was asked for, which exits 2
    warmup: int = 0
    probe: str | None = None  # what counted the tensor bytes: counting-allocator, python, sim or cuda
    threads: int | None = None
    cpu_capability: str | None = None
    counted: str | None = None  # what `watch` took for a step
    baseline: dict[str, float] = field(default_factory=dict)  # the metrics it was compared with
    tables: list[Table] = field(default_factory=list, repr=False)
    series: list[Series] = field(default_factory=list, repr=False)  # the judged device's tensor bytes first
    emulated: bool = False
    gpu: str | None = None  # an emulated card as --gpu names it, or a real one as CUDA does
    values: Values | None = "exact"  # None when an emulated process ended before it could tell
    holders: list[Holder] = field(default_factory=list)  # of memory that stays or has run out, largest first
    coverage: Coverage | None = field(default=None, repr=False)
    breakdown: Breakdown | None = field(default=None, repr=False)
    levels: list[Level] = field(default_factory=list, repr=False)  # for a comparison with another result
    recomputes: bool | None = None  # activations, as checkpointing does. It is known where the levels are
    update_command: str | None = None  # that accepts its regressions
    set_aside: str | None = None  # the folder with what the program wrote, if that was taken back
    choices: dict[str, str | int] = field(default_factory=dict)  # of `fit`: the values of its other knobs
    remedies: list[Remedy] = field(default_factory=list, repr=False)
    plan: RemedyPlan | None = field(default=None, repr=False)
    history: History | None = field(default=None, repr=False)  # of a job that ran for a while
    output: str = field(default="", repr=False)  # the end of what a workload printed. It is never saved

    @property
    def has_run_out(self) -> bool:
        """Whether it ended in an out-of-memory error."""
        is_found = any(one.kind == "out_of_memory" for one in self.findings)
        return is_found or bool(self.breakdown and self.breakdown.moment.endswith("out-of-memory"))

    def raise_for_findings(self) -> None:
        """Raise `CheckFailed` with the full diagnosis, unless the verdict is `pass`."""
        if self.verdict != "pass":
            __tracebackhide__ = True
            raise CheckFailed(str(self))

    def __str__(self) -> str:
        return str(import_module("memleak.render.text").describe(self))  # late, since renderers import this

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return str(import_module("memleak.render.notebook").embed(self))


def decide(
    draft: Result, *, doubt: str | None = None, error: str | None = None, findings_stand: bool = True
) -> Result:
    """Return the draft with its verdict. Every pass, fail and inconclusive comes from here.

    `doubt` says why it cannot pass, and `error` why the work broke off. Findings outrank both if they stand.
    """
    verdict: Verdict = "error" if error else "inconclusive" if doubt else "pass"
    if draft.findings and findings_stand:
        verdict = "fail"
    return replace(draft, verdict=verdict, ok=verdict == "pass", reason=error or doubt or None)


@dataclass(frozen=True)
class Report:
    """The results of one command, and where they were measured."""

    environment: dict[str, str]
    results: list[Result]


def exit_code(results: Sequence[Result]) -> int:
    """Return the exit code that the results add up to, in the order of precedence 2, 1, 3, 0."""
    judged = [result for result in results if result.verdict != "skipped"]
    if any(result.bad_input for result in judged):
        return 2
    if any(not result.ok and result.verdict in ("pass", "fail") for result in judged):
        return 1
    return 0 if judged and all(result.ok for result in judged) else 3
