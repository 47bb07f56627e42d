"""Runs the job with each remedy that applies, and finds the least intrusive set with which it fits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from memleak.capture.fit_runs import Length
from memleak.emulator.launch import ranks_in_job
from memleak.fit.questions import confirmed_search, estimate_need, largest_fit
from memleak.fit.trials import End, Run, Trial
from memleak.fit.work import Work, together, trial_of
from memleak.model import routine_notes
from memleak.model.cards import MIB
from memleak.model.remedies import (
    BF16,
    CARD_COUNT,
    CHANGE_RESULTS,
    CHECKPOINTING,
    EIGHT_BIT,
    FUSED,
    REMEDIES,
    SHARD,
    Remedy,
    RemedyPlan,
)
from memleak.system.text import listed

_UNKNOWN_SHAPE = "A value that the emulator had not computed decided what to allocate."
_HARMLESS = 1.05  # times the job's own peak
_NATIVE_BF16 = 8.0  # the least compute capability
_NODE = 8  # cards
_CARD_COUNTS = (*range(2, _NODE), *range(_NODE, 8 * _NODE + 1, _NODE))


@dataclass
class Remedies:
    rows: list[Remedy] = field(default_factory=list)
    plan: RemedyPlan | None = None
    notes: list[str] = field(default_factory=list)


def try_remedies(shown: Trial, values: range | None, *, has_ranks: bool) -> Work[Remedies]:
    """`shown` is the run of the job as it stands."""
    account = shown.account
    quick, settled = (account.enough, account.settled) if shown.is_complete else (Length.LONG, Length.LONG)
    run = replace(shown.run, length=quick, remedies=frozenset(), is_explained=False)
    offers = dict((yield from trial_of(run)).account.offers)
    for name, is_useless in ((CHECKPOINTING, shown.result.recomputes), (SHARD, has_ranks)):
        if is_useless:
            offers.pop(name, None)
    if BF16 in offers and run.card and float(run.card.capability) < _NATIVE_BF16:
        offers[BF16] += f" (slow on a {run.card.name}, which has no bf16 units)"
    trying = _Trying(run, settled, offers, values)
    rows = yield from together([trying.row(name) for name in REMEDIES if name in offers])
    trying.found.rows = [row for row in rows if row]
    if not shown.fits:
        yield from trying.find_plan(shown.peak or math.inf)
    return trying.found


@dataclass
class _Trying:
    run: Run  # of the length with which to search
    settled: Length | int  # for which a remedy must fit
    offers: dict[str, str]
    values: range | None
    found: Remedies = field(default_factory=Remedies)

    def row(self, name: str) -> Work[Remedy | None]:
        trial = yield from self._trial([name], self.run.length)
        if figures := (yield from self._figures([name], trial)):
            return Remedy(name=name, **figures)
        cause = trial.problem or trial.result.reason or "It runs out of memory on any card."
        self.found.notes.append(f"{name} is left out, since the job does not run with it. {cause}")
        return None

    def find_plan(self, peak: float) -> Work[None]:
        """Choose with quick runs. Only if the whole job refutes that choice, choose again with long ones."""
        notes = self.found.notes
        # One may do harm, as bf16 does on a card with no fused attention for it.
        alone = {row.name: row.fits for row in self.found.rows if row.peak_bytes <= _HARMLESS * peak}
        for length in dict.fromkeys([self.run.length, Length.LONG]):
            if not (names := (yield from self._least(alone, length))):
                return
            trial = yield from trial_of(
                replace((yield from self._trial(names, length)).run, length=Length.LONG)
            )
            if trial.is_final or trial.account.unknown_shapes:
                cause = trial.problem or (trial.leaks[0].message if trial.leaks else _UNKNOWN_SHAPE)
                notes.append(f"With {listed(names)} the first steps fit, but that is not confirmed. {cause}")
                return
            if trial.fits and (figures := (yield from self._figures(names, trial))):
                self.found.plan = RemedyPlan(names=names, **figures)
                notes.append(routine_notes.PLAN_COVERS.format(trial.account.covers))
                notes += [f"It did not reach {one}." for one in trial.account.unseen]
                return

    def _figures(self, names: Sequence[str], trial: Trial) -> Work[dict[str, Any] | None]:
        estimate, best = (yield from estimate_need(trial, self.settled)), None
        if trial.problem or estimate.peak is None or estimate.needed is None:
            return None
        if self.values:
            quick = replace(trial.run, length=self.run.length)
            length = Length.LONG if trial.run.length is Length.LONG else self.settled
            best = largest_fit((yield from confirmed_search(quick, self.values, length)))
        capacity, needed = trial.account.room + trial.headroom, estimate.needed
        if trial.end is End.OUT_OF_MEMORY:  # a run outranks a replay
            needed = max(needed, capacity + 2 * MIB)
        elif trial.run.length is Length.LONG:
            needed = min(needed, trial.needed or needed)
        cards = ranks_in_job() or trial.run.cards
        return {
            "how": "\n".join(self.offers[name].replace(CARD_COUNT, str(cards)) for name in names),
            "peak_bytes": estimate.peak,
            "needed_bytes": needed,
            "fits": trial.fits and needed <= capacity,
            "changes_results": not CHANGE_RESULTS.isdisjoint(names),
            "largest_fit": best and best.run.value,
            "cards": cards if SHARD in names else 1,
        }

    def _trial(self, names: Sequence[str], length: Length | int) -> Work[Trial]:
        """Run with these remedies. Sharding takes the fewest cards that do, or one node if none do."""
        applied = frozenset(names) - ({FUSED} if EIGHT_BIT in names else set())
        run = replace(self.run, remedies=applied, length=length)
        if SHARD not in names or ranks_in_job():
            return (yield from trial_of(run))
        pair, node = yield [replace(run, cards=2), replace(run, cards=_NODE)]
        if pair.fits or pair.problem:
            return pair
        counts = [count for count in _CARD_COUNTS[1:] if (count < _NODE if node.fits else count > _NODE)]
        # What is sharded shrinks as one over the cards, so too few need no run.
        sharded = (pair.load - node.load) / (1 / 2 - 1 / _NODE)
        counts = [count for count in counts if node.load + sharded * (1 / count - 1 / _NODE) <= 1]
        best, index = node, 0
        while counts and not node.problem:
            trial = yield from trial_of(replace(run, cards=counts[index]))
            best, counts = (trial, counts[:index]) if trial.fits else (best, counts[index + 1 :])
            index = len(counts) // 2
        return best

    def _least(self, alone: dict[str, bool], length: Length | int) -> Work[list[str]]:
        """`alone` says of each remedy whether it is enough by itself."""

        def fits(names: list[str]) -> Work[bool | None]:
            if len(names) == 1 and (length is not Length.LONG or not alone[names[0]]):
                return alone[names[0]]
            trial = yield from self._trial(names, length)
            # Sharding needs room for NCCL, which may be more than it saves.
            return trial.fits or (None if trial.problem or SHARD in names else False)

        return (yield from least_intrusive(list(alone), fits))


def least_intrusive(names: list[str], fits: Callable[[list[str]], Work[bool | None]]) -> Work[list[str]]:
    """Return the set that fits whose last name is earliest, and likewise for its others. It may be empty.

    `fits` gives None where the set's last name may be what stands in the way.
    It is cheap for one name alone.
    """
    for index, name in enumerate(names):
        if (yield from fits([name])):
            if not (index and (yield from fits(names[:index]))):
                return [name]
            names = names[:index]
            break
    while names and (verdict := (yield from fits(names))) is not True:
        names = names[:-1] if verdict is None else []
    for name in reversed(names):
        rest = [one for one in names if one != name]
        if rest and (yield from fits(rest)):
            names = rest
    return names
