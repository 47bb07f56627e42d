"""Searches one card after another."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from memleak.analysis.ranks import merge
from memleak.capture.records import Plan
from memleak.emulator.choice import emulate_if_asked
from memleak.emulator.launch import Emulation, enter
from memleak.fit.answer import answer_of
from memleak.fit.cards import DEFAULT_HEADROOM, chosen_cards, without_headroom
from memleak.fit.search import next_value
from memleak.fit.target import Program, Target, find_program
from memleak.fit.trials import Bounds, Trial, run_trial
from memleak.model.results import Result
from memleak.settings import Settings
from memleak.supervisor.supervisor import Supervisor
from memleak.system.errors import UsageError
from memleak.system.tasks import Task

_log = logging.getLogger("memleak")


@dataclass
class Fitter:
    target: Target
    configured: Settings
    flags: dict[str, Any]
    open_supervisor: Callable[[str], AbstractContextManager[Supervisor]]  # is given what to preload
    _reserved: dict[int, int] = field(default_factory=dict)  # bytes by value, on the cards so far
    _was_interrupted: bool = False

    def fit(self, gpus: Sequence[str], headroom: int | None) -> list[Result]:
        """Return a result for each card. Without a `headroom`, an emulated card gets the default."""
        cards = chosen_cards(gpus, self.configured, self.flags)
        if not cards:
            emulate_if_asked(self.configured, {**self.flags, "gpu": gpus[0] if gpus else None})
            return [self._on_card(None, headroom or 0)]
        headroom, results = DEFAULT_HEADROOM if headroom is None else headroom, []
        for card, smaller in [(card, without_headroom(card, headroom)) for card in cards]:
            enter(smaller)
            self.configured = self.configured.updated(gpu=card.gpu)
            result = self._on_card(card, headroom, smaller.card.capacity)
            name = f"{result.name} on {card.card.description}" if len(cards) > 1 else result.name
            results.append(replace(result, name=name))
            if self._was_interrupted:
                break
        return results

    def _on_card(self, emulation: Emulation | None, headroom: int, room: int = 0) -> Result:
        settings = replace(self.configured, limits={}).updated(**self.flags)
        has_no_card = settings.device in ("cpu", "sim")
        if has_no_card and not settings.limits:
            advice = "Give one, such as --limit peak_bytes=8GiB."
            raise UsageError(f"On {settings.device} there is no card to fill, so fit needs a limit. {advice}")
        if has_no_card and headroom and not emulation:
            raise UsageError(f"--headroom is room on a card, and {settings.device} is none.")
        preload = (
            f"memleak.agent.steps.fit_trial:preload_for_{'scripts' if self.target.is_script else 'workloads'}"
        )
        with self.open_supervisor(preload) as supervisor:
            if not emulation and not settings.limits:
                _require_gpu(supervisor, settings)
            program = find_program(supervisor, self.target, self.configured, self.flags)
            if isinstance(program, Result):
                return program
            bounds = Bounds(settings.limits, 0 if emulation else headroom)
            trials = self._search(supervisor, program, bounds, room)
            self._was_interrupted = supervisor.was_interrupted
        free = (trial for trial in trials if trial.reading.reserved and not trial.reading.was_pressed)
        self._reserved |= {trial.value: trial.reserved for trial in free}
        card = emulation.card if emulation else None
        return answer_of(program.plan.name, self.target.span, trials, card, headroom)

    def _search(self, supervisor: Supervisor, program: Program, bounds: Bounds, room: int) -> list[Trial]:
        span, trials = self.target.span, list[Trial]()
        expected = {} if bounds.limits else {value: size / room for value, size in self._reserved.items()}
        # A script may load data for as long as it likes, as under `watch`.
        timeout = self.flags["timeout"] if self.target.is_script else program.plan.settings.timeout
        show = supervisor.on_progress
        supervisor.on_progress = lambda plan, step: show(replace(plan, name=span.at(value or 0)), step)
        while (value := next_value(span.values, [trial.reading for trial in trials], expected)) is not None:
            trials.append(trial := run_trial(supervisor, program, bounds, value, timeout))
            _log.debug("%s: %s", span.at(value), trial.end.value)
            if trial.problem:
                break
        return trials


def _require_gpu(supervisor: Supervisor, settings: Settings) -> None:
    plan = Plan("looking for a GPU", replace(settings, ranks=None))
    outcomes = supervisor.run(
        plan, Task("memleak.agent.steps.fit_trial:require_gpu", ()), timeout=None, keep=False
    )
    if (result := merge(outcomes, plan)[0]).bad_input:
        raise UsageError(result.reason)
