"""A question that takes several runs is a generator: it yields the next runs, and is sent their trials."""

from collections.abc import Generator, Sequence
from typing import TypeVar

from memleak.fit.trials import Run, Trial

T = TypeVar("T")
Work = Generator[list[Run], list[Trial], T]


def trial_of(run: Run) -> Work[Trial]:
    return (yield [run])[0]


def together(works: Sequence[Work[T]]) -> Work[list[T]]:
    """Advance several questions in step, so that their runs can share the cores."""
    results: dict[int, T] = {}
    sent: dict[int, list[Trial] | None] = dict.fromkeys(range(len(works)))
    while sent:
        wanted: dict[int, list[Run]] = {}
        for index, trials in sent.items():
            try:
                wanted[index] = next(works[index]) if trials is None else works[index].send(trials)
            except StopIteration as stop:
                results[index] = stop.value
        answers = iter((yield [run for runs in wanted.values() for run in runs]))
        sent = {index: [next(answers) for _ in runs] for index, runs in wanted.items()}
    return [results[index] for index in range(len(works))]
