"""Runs the job with each remedy that applies, and finds the least intrusive set with which it fits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from memleak.capture.fit_runs import Length
from memleak.emulator.launch import ranks_in_job
from memleak.fit.questions import largest_fit, search, with_room
from memleak.fit.trials import Run, Trial
from memleak.fit.work import Work, together, trial_of
from memleak.model.remedies import (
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

_NODE = 8  # cards
_CARD_COUNTS = (*range(2, _NODE), *range(_NODE, 8 * _NODE + 1, _NODE))


@dataclass
class Remedies:
    rows: list[Remedy] = field(default_factory=list)
    plan: RemedyPlan | None = None
    notes: list[str] = field(default_factory=list)


def try_remedies(shown: Trial, values: range | None, *, has_ranks: bool) -> Work[Remedies]:
    """`shown` is the run of the job as it stands."""
    length = shown.account.enough if shown.is_complete else Length.LONG
    run = replace(shown.run, length=length, remedies=frozenset())
    offers = dict((yield from trial_of(run)).account.offers)
    for name, is_useless in ((CHECKPOINTING, shown.result.recomputes), (SHARD, has_ranks)):
        if is_useless:
            offers.pop(name, None)
    return (yield from _Trying(run, offers, values).all(needs_plan=not shown.fits))


@dataclass
class _Trying:
    run: Run
    offers: dict[str, str]
    values: range | None
    found: Remedies = field(default_factory=Remedies)

    def all(self, *, needs_plan: bool) -> Work[Remedies]:
        names = [name for name in REMEDIES if name in self.offers]
        rows = yield from together([self._row(name) for name in names])
        self.found.rows = [row for row in rows if row]
        for length in dict.fromkeys([self.run.length, Length.LONG] if needs_plan else []):
            self.run = replace(self.run, length=length)
            if not (names := (yield from self._least([row.name for row in self.found.rows]))):
                break
            run = (yield from self._trial(names)).run
            trial = yield from trial_of(replace(run, length=Length.LONG))
            if trial.fits and not trial.leaks and (figures := (yield from self._figures(names, trial, run))):
                self.found.plan = RemedyPlan(names=names, **figures)
                self.found.notes.append(f"The run of the plan covers {trial.account.covers}.")
                self.found.notes += [f"It did not reach {one}." for one in trial.account.unseen]
                break
            if trial.is_final:
                cause = trial.problem or trial.leaks[0].message
                self.found.notes.append(
                    f"With {' and '.join(names)} the first steps fit, but not the rest. {cause}"
                )
                break
        return self.found

    def _row(self, name: str) -> Work[Remedy | None]:
        trial = yield from self._trial([name])
        if figures := (yield from self._figures([name], trial, trial.run)):
            return Remedy(name=name, **figures)
        cause = trial.problem or "It ran out of memory even with no ceiling."
        self.found.notes.append(f"{name} is left out, since the job does not run with it. {cause}")
        return None

    def _figures(self, names: Sequence[str], trial: Trial, to_search: Run) -> Work[dict[str, Any] | None]:
        peak, needed = yield from with_room(trial)
        if trial.problem or peak is None or needed is None:
            return None
        known = [trial] if trial.run == to_search else []
        best = largest_fit((yield from search(to_search, self.values, known))) if self.values else None
        cards = ranks_in_job() or trial.run.cards
        return {
            "how": "\n".join(self.offers[name].replace(CARD_COUNT, str(cards)) for name in names),
            "peak_bytes": peak,
            "needed_bytes": needed,
            "fits": trial.fits,
            "changes_results": not CHANGE_RESULTS.isdisjoint(names),
            "largest_fit": best and best.run.value,
            "cards": cards,
        }

    def _trial(self, names: Sequence[str]) -> Work[Trial]:
        """Run with these remedies. Sharding takes the fewest cards that do, or one node if none do."""
        run = replace(self.run, remedies=frozenset(names) - ({FUSED} if EIGHT_BIT in names else set()))
        if SHARD not in names or ranks_in_job():
            return (yield from trial_of(run))
        pair = yield from trial_of(replace(run, cards=2))
        if pair.fits or pair.problem:
            return pair
        node = best = yield from trial_of(replace(run, cards=_NODE))
        counts = [count for count in _CARD_COUNTS[1:] if (count < _NODE if node.fits else count > _NODE)]
        # What is sharded shrinks as one over the cards, which gives the place to start.
        sharded = (pair.load - node.load) / (1 / 2 - 1 / _NODE)
        counts = [count for count in counts if node.load + sharded * (1 / count - 1 / _NODE) <= 1]
        while counts and not node.problem:
            trial = yield from trial_of(replace(run, cards=counts[len(counts) // 2]))
            counts = counts[: len(counts) // 2] if trial.fits else counts[len(counts) // 2 + 1 :]
            best = trial if trial.fits else best
        return best

    def _least(self, candidates: list[str]) -> Work[list[str]]:
        """Return the set that fits whose most intrusive remedy is least so, and so on for the rest."""
        alone = next((row.name for row in self.found.rows if row.fits), None)
        chosen = candidates[: candidates.index(alone) + 1] if alone else candidates
        if not (alone and (yield from self._trial([alone])).fits):
            # The most intrusive may not work beside another.
            while chosen and (yield from self._trial(chosen)).problem:
                chosen = chosen[:-1]
            if not (chosen and (yield from self._trial(chosen)).fits):
                return []
        elif len(chosen) == 1 or not (yield from self._trial(chosen[:-1])).fits:
            return [alone]
        for name in reversed(chosen):
            rest = [one for one in chosen if one != name]
            if rest and (yield from self._trial(rest)).fits:
                chosen = rest
        return chosen
