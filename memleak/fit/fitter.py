"""Answers for each card and each combination of choices."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from memleak.analysis.ranks import merge
from memleak.capture.fit_runs import IMPORTS
from memleak.capture.records import Plan
from memleak.emulator.choice import emulate_if_asked
from memleak.emulator.launch import enter
from memleak.fit.answer import result_of
from memleak.fit.cards import BYTES_PER_COMMUNICATOR, DEFAULT_HEADROOM, chosen_cards, require_room
from memleak.fit.imports import shared_imports
from memleak.fit.knobs import describe
from memleak.fit.questions import answer, size_up
from memleak.fit.remedies import try_remedies
from memleak.fit.runner import Bounds, Runner
from memleak.fit.target import Target, find_program
from memleak.fit.trials import Run
from memleak.fit.work import Work, together
from memleak.model.cards import Card
from memleak.model.results import Result
from memleak.settings import Settings
from memleak.supervisor.supervisor import Supervisor
from memleak.system.errors import UsageError
from memleak.system.tasks import Task


@dataclass
class Fitter:
    target: Target
    configured: Settings
    flags: dict[str, Any]
    remedies: bool | None  # None tries them where the job does not fit
    open_supervisor: Callable[[str], AbstractContextManager[Supervisor]]  # is given what to preload

    def fit(self, gpus: Sequence[str], headroom: int | None) -> list[Result]:
        """Without a `headroom`, an emulated card gets the defaults."""
        emulations = chosen_cards(gpus, self.configured, self.flags)
        cards = [one.card for one in emulations]
        per_communicator = BYTES_PER_COMMUNICATOR * (headroom is None)
        headroom = DEFAULT_HEADROOM * bool(cards) if headroom is None else headroom
        for card in cards:
            require_room(card, headroom)
        if emulations:
            self.configured = self.configured.updated(gpu=emulations[0].gpu)
        settings = replace(self.configured, limits={}).updated(**self.flags)
        self._validate(settings, headroom, is_emulated=bool(cards))
        if emulations:
            enter(emulations[0])
        else:
            emulate_if_asked(self.configured, {**self.flags, "gpu": gpus[0] if gpus else None})
        # A rank's packages may read its number as they are imported.
        shared = shared_imports(self.target)[: int(not self.target.is_script) if settings.ranks else None]
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # or each run would count as a training
        os.environ[IMPORTS] = json.dumps(shared)
        with self.open_supervisor("memleak.agent.fit.preloading:preload") as supervisor:
            if not (cards or settings.limits):
                _require_gpu(supervisor, settings)
            program = find_program(supervisor, self.target, self.configured, self.flags)
            if isinstance(program, Result):
                return [program]
            # A script may load data for as long as it likes, as under `watch`.
            timeout = self.flags["timeout"] if self.target.is_script else program.plan.settings.timeout
            bounds = Bounds(settings.limits, headroom, per_communicator, timeout)
            return self._on_each(Runner(supervisor, program, bounds), cards)

    def _validate(self, settings: Settings, headroom: int, *, is_emulated: bool) -> None:
        has_no_card = settings.device in ("cpu", "sim")
        if has_no_card and not settings.limits:
            advice = "Give one, such as --limit peak_bytes=8GiB."
            raise UsageError(f"On {settings.device} there is no card to fill, so fit needs a limit. {advice}")
        if has_no_card and headroom and not is_emulated:
            raise UsageError(f"--headroom is room on a card, and {settings.device} is none.")
        if self.remedies and (has_no_card or not is_emulated):
            raise UsageError("--remedies runs on the emulated GPU, so it needs --gpu CARD.")

    def _on_each(self, runner: Runner, cards: Sequence[Card | None]) -> list[Result]:
        results: list[Result] = []
        for card in cards or [None]:
            runs = [Run(card, choices) for choices in self.target.knobs.combinations]
            on = f"on {card.description}" if card and len(cards) > 1 else ""
            names = (
                " ".join(filter(None, [runner.program.plan.name, describe(one.choices), on])) for one in runs
            )
            works = [self._result(runner, run, name) for run, name in zip(runs, names, strict=True)]
            results += runner.finish(together(works))
            if runner.supervisor.was_interrupted:
                break
        set_aside = next(filter(None, (trial.result.set_aside for trial in runner.trials.values())), None)
        return [replace(result, set_aside=set_aside) for result in results]

    def _result(self, runner: Runner, run: Run, name: str) -> Work[Result]:
        span = self.target.knobs.span
        values = span.values if span else None
        found = yield from answer(run, values, _expected(runner, run))
        shown = found.shown
        works: list[Work[Any]] = [size_up(found, values)]
        is_wanted = not shown.fits if self.remedies is None else self.remedies
        if is_wanted and run.card and shown.account.room and not shown.is_final:
            plan = runner.program.plan
            works.append(try_remedies(shown, values, has_ranks=bool(plan.settings.ranks) or plan.is_command))
        _, *remedies = yield from together(works)
        return result_of(name, span, found, *remedies)


def _expected(runner: Runner, run: Run) -> dict[int, float]:
    """Return the loads that the runs on earlier cards foretell for this one."""
    if run.card is None or runner.bounds.limits:
        return {}
    alike = (one for one in runner.trials.values() if replace(one.run, card=run.card, value=0) == run)
    free = (one for one in alike if one.fits and not one.reading.was_pressed)
    return {one.run.value: one.account.highest / (run.card.capacity - one.headroom) for one in free}


def _require_gpu(supervisor: Supervisor, settings: Settings) -> None:
    plan = Plan("looking for a GPU", replace(settings, ranks=None))
    outcomes = supervisor.run(plan, Task("memleak.agent.fit.trial:require_gpu", ()), timeout=None, keep=False)
    if (result := merge(outcomes, plan)[0]).bad_input:
        raise UsageError(result.reason)
