"""One run of the job, and whether it fitted."""

import enum
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from memleak.analysis.limits import limit_findings
from memleak.analysis.ranks import Outcome
from memleak.capture.fit_runs import Account, Length
from memleak.fit.knobs import Choices
from memleak.fit.search import Reading
from memleak.model.cards import Card
from memleak.model.results import BUILT_IN_METRICS, Finding, Result
from memleak.system.errors import UsageError, suggest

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
class Run:
    """What to run."""

    card: Card | None = None  # an emulated one, with its headroom
    choices: Choices = ()
    value: int = 0  # of the range, if there is one
    length: Length | int = Length.SHORT
    remedies: frozenset[str] | None = None
    cards: int = 1  # to shard over
    replayed: Length | int | None = None  # only that run's requests are made, for this long, to find its room
    is_explained: bool = True  # its peak has a breakdown


@dataclass(frozen=True)
class Trial:
    """A run that is over, by the rank that decided it."""

    run: Run
    end: End
    result: Result
    account: Account = field(default_factory=Account)
    headroom: int = 0  # for the context. That for communicators is in the account
    is_complete: bool = (
        False  # it took all its steps, as it does on an emulated card even if that is too small
    )
    load: float = 0  # as a share of the tightest bound
    broken: list[Finding] = field(default_factory=list)  # limits
    leaks: list[Finding] = field(default_factory=list)
    problem: str = ""  # why it has failed or was not measured

    @property
    def fits(self) -> bool:
        return self.end is End.FITS

    @property
    def is_final(self) -> bool:
        """Whether no other value could lead to an answer."""
        return bool(self.problem or self.leaks)

    @property
    def peak(self) -> int | None:
        """A card must hold the set-up too, which a limit leaves out."""
        if not self.is_complete:
            return None
        return (
            _highest_peak(self.result) if self.account.room else int(self.result.metrics.get("peak_bytes", 0))
        )

    @property
    def held(self) -> int:
        """The most that its tensors and workspaces took of the card."""
        return _highest_peak(self.result) + int(self.result.metrics.get("workspace_bytes", 0))

    @property
    def reserved(self) -> int:
        return self.account.highest - self.account.communicator_bytes

    @property
    def needed(self) -> int | None:
        """The card that it took, with all that the allocator kept as cache."""
        return self.account.highest + self.headroom if self.is_complete and self.account.highest else None

    @property
    def reading(self) -> Reading:
        reading = Reading(self.run.value, self.fits, self.load, not self.is_complete)
        if not (self.account.room and self.is_complete):
            return reading
        was_pressed = any(one.values[-1] for one in self.result.series if one.name == "retries")
        return replace(reading, reserved=self.account.highest / self.account.room, was_pressed=was_pressed)


def _highest_peak(result: Result) -> int:
    return int(max(result.metrics.get(name, 0) for name in ("peak_bytes", "setup_peak_bytes")))


def judge_trial(
    run: Run,
    outcomes: Sequence[Outcome],
    results: Sequence[Result],
    accounts: Sequence[Account],
    limits: Mapping[str, float],
) -> Trial:
    """`outcomes` and `results` have an item for each rank."""
    first = accounts[0] if accounts else Account()
    fullest = max(accounts, key=lambda one: (bool(one.refusal), one.highest - one.room), default=first)
    account = replace(fullest, covers=first.covers, unseen=first.unseen, enough=first.enough)
    account.unknown_shapes = sorted({line for one in accounts for line in one.unknown_shapes})
    pairs = (
        () if first.was_interrupted else zip(outcomes, results, strict=False)
    )  # each rank at its own moment
    failed = [result for one, result in pairs if one.failed_at or result.verdict in ("error", "skipped")]
    culprit = next((result for result in failed if result.traceback), failed[0] if failed else None)
    leaks = (
        next(filter(None, (_leaks_of(one, first) for one in results)), [])
        if run.length is Length.LONG
        else []
    )
    trial = Trial(run, End.OUT_OF_MEMORY, culprit or results[0], account, leaks=leaks)
    if refusal := account.refusal:
        result = replace(trial.result, device=f"cuda:{refusal.device}")
        return replace(trial, result=result, load=(refusal.allocated + refusal.requested) / account.room)
    if culprit and (account.highest > account.room or _CARD_IS_FULL.search(culprit.traceback or "")):
        return trial
    if culprit:
        return replace(trial, end=End.FAILED, problem=culprit.reason or "", leaks=[])
    if doubts := [doubt for one in outcomes for doubt in one.blind_spots]:
        return replace(trial, end=End.UNMEASURED, problem=" ".join(dict.fromkeys(doubts)))
    trials = [_judge_rank(replace(trial, result=result), limits) for result in results]
    return max(trials, key=lambda trial: (trial.end is End.UNMEASURED, not trial.fits, trial.load))


def _leaks_of(result: Result, account: Account) -> list[Finding]:
    """Return the growth that fills the judged device, or that hangs on its tensors as a graph does.

    Outside training, tensors that get longer and no more numerous are taken for a decoder's cache.
    """
    counts = next(
        (one.values for one in result.series if (one.name, one.device) == ("blocks", result.device)), []
    )
    if counts and not account.has_trained and counts[-1] <= max(counts[: 1 + len(counts) // 2]):
        return []
    growth = (one for one in result.findings if one.kind == "growth")
    return [
        one
        for one in growth
        if one.resource == "graph" or (one.resource, one.device) == ("tensor", result.device)
    ]


def _judge_rank(trial: Trial, limits: Mapping[str, float]) -> Trial:
    result, account = trial.result, trial.account
    if "peak_bytes" not in result.metrics and "setup_peak_bytes" in result.metrics:  # it ended in warm-up
        result = replace(result, metrics={"peak_bytes": _highest_peak(result), **result.metrics})
    metrics, is_on_card = result.metrics, bool(account.room) and (result.device or "").startswith("cuda")
    if not (is_on_card or limits):
        advice = "Move its tensors there, or give a limit such as --limit peak_bytes=8GiB."
        return replace(trial, end=End.UNMEASURED, problem=f"It never used the GPU. {advice}")
    for name in limits.keys() - metrics.keys():
        problem = f"There is a limit on {name!r}, but no such metric was measured."
        if name not in BUILT_IN_METRICS:
            raise UsageError(f"{problem} {suggest(name, metrics)}")
        return replace(trial, end=End.UNMEASURED, problem=problem)
    # A limit of zero and a metric that is NaN decide a run, but give the curve nothing to go by.
    loads = [load for name, limit in limits.items() if limit and 0 <= (load := metrics[name] / limit) < 1e18]
    if is_on_card:
        loads.append((trial.held + account.communicator_bytes) / account.room)
    else:
        account = replace(account, room=0, highest=0)
    broken = limit_findings(metrics, limits, result.device)
    is_full = bool(trial.run.card) and account.highest > account.room
    end = End.OUT_OF_MEMORY if is_full else End.OVER_LIMIT if broken else End.FITS
    trial = replace(trial, end=end, result=result, account=account, is_complete=True)
    return replace(trial, load=max(loads, default=0), broken=[] if is_full else broken)
