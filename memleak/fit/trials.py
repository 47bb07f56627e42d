"""Runs a program with one value, and says whether it fitted."""

import enum
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from memleak.analysis.limits import limit_findings
from memleak.analysis.ranks import Outcome, merge
from memleak.capture.card_states import CardState, read_states
from memleak.fit.search import Reading
from memleak.fit.target import Program
from memleak.model.results import BUILT_IN_METRICS, Finding, Result
from memleak.supervisor.supervisor import Supervisor
from memleak.system.errors import UsageError, suggest
from memleak.system.ranks import rank_environments
from memleak.system.tasks import Task

# How a full card shows where torch's native allocator is not the one that notices.
_CARD_IS_FULL = re.compile(
    r"^\S*OutOfMemoryError\b|^\S+: .*(CUDA error: out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED)", re.M
)


class End(enum.Enum):
    """How a run ended, as a report words it."""

    FITS = "fits"
    OUT_OF_MEMORY = "out of memory"
    OVER_LIMIT = "over the limit"
    FAILED = "failed"  # for another reason
    UNMEASURED = "not measured"
    INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class Bounds:
    """What a run must stay within."""

    limits: Mapping[str, float]
    kept_free: int = 0  # of a real card. An emulated one is made smaller instead


@dataclass(frozen=True)
class Trial:
    """One run, by the rank that decided it."""

    value: int
    end: End
    result: Result
    load: float = 0  # as a share of the tightest bound
    card: CardState | None = None  # at the first refusal, if there was one
    broken: list[Finding] = field(default_factory=list)
    problem: str = ""  # why it has failed or was not measured

    @property
    def peak(self) -> int | None:
        """None unless it ran to its end. A card must hold the set-up too, which a limit leaves out."""
        if self.end not in (End.FITS, End.OVER_LIMIT):
            return None
        return _highest_peak(self.result) if self.card else int(self.result.metrics.get("peak_bytes", 0))

    @property
    def reserved(self) -> int:
        return int(self.result.metrics.get("reserved_bytes", 0))

    @property
    def reading(self) -> Reading:
        reading = Reading(self.value, self.end is End.FITS, self.load, self.end is End.OUT_OF_MEMORY)
        if self.card is None or self.peak is None:
            return reading
        was_pressed = any(one.values[-1] for one in self.result.series if one.name == "retries")
        return replace(reading, reserved=self.reserved / self.card.room, was_pressed=was_pressed)


def _highest_peak(result: Result) -> int:
    return int(max(result.metrics.get(name, 0) for name in ("peak_bytes", "setup_peak_bytes")))


def run_trial(
    supervisor: Supervisor, program: Program, bounds: Bounds, value: int, timeout: float | None
) -> Trial:
    scratch, plan = supervisor.new_scratch(), program.plan
    states = scratch / "states"
    task = Task(
        "memleak.agent.steps.fit_trial:work", (program.task(value, scratch), states, bounds.kept_free)
    )
    ranks = rank_environments(plan.settings.ranks) if plan.settings.ranks else []
    outcomes = supervisor.run(plan, task, ranks, timeout=timeout, keep=False)
    cards = read_states(states)
    shutil.rmtree(scratch, ignore_errors=True)
    results = merge(outcomes, plan)
    if results[0].bad_input:
        raise UsageError(results[0].reason)
    if supervisor.was_interrupted:
        return Trial(value, End.INTERRUPTED, results[0], problem="memleak was interrupted")
    return judge_trial(value, outcomes, results, cards, bounds.limits)


def judge_trial(
    value: int,
    outcomes: Sequence[Outcome],
    results: Sequence[Result],
    cards: Sequence[CardState],
    limits: Mapping[str, float],
) -> Trial:
    """`outcomes` and `results` have an item for each rank."""
    pairs = zip(outcomes, results, strict=False)
    failed = [result for one, result in pairs if one.failed_at or result.verdict in ("error", "skipped")]
    culprit = next((result for result in failed if result.traceback), failed[0] if failed else None)
    if refusal := next((state for state in cards if state.requested), None):
        result = replace(culprit or results[0], device=f"cuda:{refusal.device}")
        load = (refusal.allocated + refusal.requested) / refusal.room
        return Trial(value, End.OUT_OF_MEMORY, result, load, refusal)
    if culprit and _CARD_IS_FULL.search(culprit.traceback or ""):
        return Trial(value, End.OUT_OF_MEMORY, culprit)
    card = min(cards, key=lambda state: state.room, default=None)
    if culprit:
        return Trial(value, End.FAILED, culprit, card=card, problem=culprit.reason or "")
    if doubts := [doubt for one in outcomes for doubt in one.blind_spots]:
        return Trial(value, End.UNMEASURED, results[0], problem=" ".join(dict.fromkeys(doubts)))
    trials = [_judge_rank(value, result, card, limits) for result in results]
    return max(trials, key=lambda trial: (trial.end is End.UNMEASURED, trial.end is not End.FITS, trial.load))


def _judge_rank(value: int, result: Result, card: CardState | None, limits: Mapping[str, float]) -> Trial:
    if "peak_bytes" not in result.metrics and "setup_peak_bytes" in result.metrics:  # it ended in warm-up
        result = replace(result, metrics={"peak_bytes": _highest_peak(result), **result.metrics})
    metrics, is_on_card = result.metrics, card is not None and (result.device or "").startswith("cuda")
    if not (is_on_card or limits):
        advice = "Move its tensors there, or give a limit such as --limit peak_bytes=8GiB."
        return Trial(value, End.UNMEASURED, result, problem=f"It never used the GPU. {advice}")
    for name in limits.keys() - metrics.keys():
        problem = f"There is a limit on {name!r}, but no such metric was measured."
        if name not in BUILT_IN_METRICS:
            raise UsageError(f"{problem} {suggest(name, metrics)}")
        return Trial(value, End.UNMEASURED, result, problem=problem)
    # A limit of zero and a metric that is NaN decide a run, but give the curve nothing to go by.
    loads = [load for name, limit in limits.items() if limit and 0 <= (load := metrics[name] / limit) < 1e18]
    if card and is_on_card:
        loads.append((_highest_peak(result) + metrics.get("workspace_bytes", 0)) / card.room)
    broken = limit_findings(metrics, limits, result.device)
    end = End.OVER_LIMIT if broken else End.FITS
    return Trial(value, end, result, max(loads, default=0), card if is_on_card else None, broken)
