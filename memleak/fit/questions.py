"""Whether a job fits, the largest value with which it does, and the card that it needs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from memleak.capture.fit_runs import Length
from memleak.fit.search import Reading, next_value
from memleak.fit.trials import End, Run, Trial
from memleak.fit.work import Work, trial_of
from memleak.model.cards import CARDS, MIB, Card

_SLACK = 0.005  # above an estimate, at the first try. Each further one adds four times as much
_MOST_TRIES = 4
_NO_CEILING = 4 << 40
_EFFECT_SHARE = 15 / 16  # of the largest value. One that is nearer may be padded to the same size


@dataclass
class Answer:
    """What the runs for one card and one combination of choices have shown."""

    trials: list[Trial]  # of the job as it stands, in the order in which they ran
    shown: (
        Trial  # the one that answers: the largest that fits, or else the smallest, or the one with a problem
    )
    needed: int | None = None
    smallest_card: Card | None = None  # that holds a job which does not fit
    same_as: int | None = None  # a smaller value with which the job allocates just the same


def largest_fit(trials: Sequence[Trial]) -> Trial | None:
    """A later run of a value is longer than an earlier one, and overrules it and all above it."""
    edge = min((one.run.value for one in trials if not one.fits), default=math.inf)
    fitting = (one for one in reversed(trials) if one.fits and one.run.value < edge)
    return max(fitting, key=lambda one: one.run.value, default=None)


def search(
    run: Run, values: range, known: Sequence[Trial] = (), expected: Mapping[int, float] | None = None
) -> Work[list[Trial]]:
    """Return the `known` trials, and those that it takes to enclose the edge."""
    trials, readings = list(known), list[Reading]()
    while not (trials and trials[-1].is_final):
        readings += [trial.reading for trial in trials[len(readings) :]]
        if next_value(values, readings, expected) is None:
            break
        if run.length is Length.LONG and trials and trials[-1].account.requests:
            # A replay is cheap beside a long run, and its room includes what fragmentation takes.
            share = (yield from estimate_need(trials[-1])).account.highest / trials[-1].account.room
            load = min(share, 1) if trials[-1].fits else max(share, 1 + _SLACK)
            readings[-1] = Reading(trials[-1].run.value, trials[-1].fits, load)
        value = next_value(values, readings, expected)
        trials.append((yield from trial_of(replace(run, value=value or 0))))
    return trials


def confirmed_search(
    run: Run, values: range, length: Length | int, expected: Mapping[int, float] | None = None
) -> Work[list[Trial]]:
    """Search, and confirm the edge with a run of that `length`. If it fails, search below with such runs."""
    trials = yield from search(run, values, (), expected)
    edge = largest_fit(trials) or trials[-1]
    # Where nothing fits, only an emulated card can go on to show what is needed.
    if not trials[-1].is_final and (edge.fits or (run.card and edge.is_complete)):
        first = yield from trial_of(replace(edge.run, length=length))
        trials += yield from search(first.run, values[: values.index(edge.run.value) + 1], [first])
    return trials


def answer(run: Run, values: range | None, expected: Mapping[int, float]) -> Work[Answer]:
    if values is None:
        trials = [(yield from trial_of(replace(run, length=Length.LONG)))]
    else:
        trials = yield from confirmed_search(run, values, Length.LONG, expected)
    best = None if trials[-1].is_final else largest_fit(trials)
    found = Answer(trials, best or trials[-1])
    if best and values and len(values) > 1 and best.run.value == values[-1]:
        found.same_as = yield from _same_as(found, values)
    return found


def size_up(found: Answer, values: range | None) -> Work[None]:
    """Add the card that the job needs and, if it does not fit, the smallest known one that holds it."""
    shown = found.shown
    if shown.fits:  # at an edge the card is all but full, so there is no less room to look for
        is_at_edge = values and shown.run.value != values[-1]
        found.needed = shown.needed if is_at_edge or shown.is_final else (yield from _confirmed_need(shown))
    elif shown.end is End.OUT_OF_MEMORY and not shown.is_final:
        found.needed = yield from _confirmed_need(shown)
        found.smallest_card = yield from _smallest_card(shown, found.needed)


def _same_as(found: Answer, values: range) -> Work[int | None]:
    """Return a value below the top of the range whose steps allocate the same, if there is one."""
    top = found.shown
    short = next(one for one in found.trials if one.run.value == top.run.value)
    lower = max((one for one in found.trials if one.run.value < top.run.value), key=_value_of, default=None)
    if lower is None or not _are_same(lower, short):
        steps_down = math.ceil(values[-1] * (1 - _EFFECT_SHARE) / values.step)
        lower = yield from trial_of(replace(short.run, value=values[max(0, len(values) - 1 - steps_down)]))
        if not _are_same(lower, short):
            return None
    if not _are_same(short, top):  # the value may matter only later, as in a validation
        lower = yield from trial_of(replace(top.run, value=lower.run.value))
        return lower.run.value if _are_same(lower, top) else None
    return lower.run.value


def _value_of(trial: Trial) -> int:
    return trial.run.value


def _are_same(one: Trial, other: Trial) -> bool:
    return (one.account.step_sizes, one.load) == (other.account.step_sizes, other.load)


def estimate_need(trial: Trial, length: Length | int | None = None) -> Work[Trial]:
    """Return the trial as if it had taken the least room in which its requests are granted for that long."""
    if trial.end is End.OUT_OF_MEMORY and not trial.is_complete and trial.run.card:  # its card could not grow
        unbounded = yield from trial_of(
            replace(trial.run, card=replace(trial.run.card, capacity=_NO_CEILING))
        )
        trial = unbounded if unbounded.is_complete else trial
    account = trial.account
    if account.requests and trial.is_complete:
        room = (yield from trial_of(replace(trial.run, replayed=length or account.settled))).account.highest
        account = replace(account, highest=room + account.communicator_bytes) if room else account
    return replace(trial, account=account)


def _confirmed_need(trial: Trial) -> Work[int | None]:
    """Return a card on which the job was seen to run."""
    estimate = yield from estimate_need(trial)
    size, card = estimate.needed, trial.run.card
    if size is None or card is None:
        return size
    run = replace(trial.run, length=estimate.account.settled, is_explained=False)
    size = size if trial.fits else max(size, card.capacity + 2 * MIB)
    for attempt in range(_MOST_TRIES):
        if trial.fits and size >= (trial.needed or 0):
            break
        if (
            yield from trial_of(replace(run, card=replace(card, capacity=size)))
        ).end is not End.OUT_OF_MEMORY:
            return size
        size = 2 * MIB * math.ceil(size * (1 + _SLACK * 4**attempt) / (2 * MIB))
    return trial.needed if trial.fits else size


def _smallest_card(trial: Trial, needed: int | None) -> Work[Card | None]:
    """Another card has other kernels and workspaces, so the job is run on it."""
    cards = sorted(
        (one for one in CARDS.values() if needed and one.capacity >= needed), key=lambda one: one.capacity
    )
    length = trial.account.settled if trial.is_complete else trial.run.length
    for card in cards:
        on_card = yield from trial_of(replace(trial.run, card=card, length=length, is_explained=False))
        if on_card.fits or on_card.end is End.INTERRUPTED:
            return card if on_card.fits else None
    return None
