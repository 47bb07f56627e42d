"""Does the runs that a question asks for, each once, and side by side where that changes nothing."""

import logging
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from memleak.analysis.ranks import Outcome, merge
from memleak.capture.fit_runs import Account, Length, Order, read_accounts
from memleak.capture.records import Plan
from memleak.emulator.launch import World
from memleak.fit.cards import without_headroom
from memleak.fit.knobs import describe
from memleak.fit.target import Program
from memleak.fit.trials import End, Run, Trial, judge_trial
from memleak.fit.work import T, Work
from memleak.model.remedies import REMEDIES
from memleak.model.results import Result
from memleak.supervisor.supervisor import Supervisor
from memleak.system.errors import UsageError
from memleak.system.host_memory import available_bytes
from memleak.system.ranks import rank_environments
from memleak.system.tasks import Task

_ENDLESS = 10**9  # steps. Such a run ends itself
_HOST_MARGIN = 2  # times the host memory of the largest run so far, that each run at once must have
_REPLAY_MARGIN = 2  # times what a run reserved, within which its least room is sought
_log = logging.getLogger("memleak")


@dataclass(frozen=True)
class Bounds:
    """What a run must stay within, besides its card."""

    limits: Mapping[str, float]
    headroom: int
    bytes_per_communicator: int
    timeout: float | None


@dataclass
class Runner:
    supervisor: Supervisor
    program: Program
    bounds: Bounds
    trials: dict[Run, Trial] = field(default_factory=dict)
    _changes_files: dict[Length | int, bool] = field(default_factory=dict)  # by the length of a run

    def finish(self, work: Work[T]) -> T:
        try:
            runs = next(work)
            while True:
                pending = [run for run in dict.fromkeys(runs) if run not in self.trials]
                while pending := [run for run in pending if run not in self.trials]:
                    self._do(pending[: self._at_once(pending)])
                runs = work.send([self.trials[run] for run in runs])
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    def _at_once(self, runs: list[Run]) -> int:
        """Each run must start from the same files, and have a real card to itself."""
        if not runs[0].card or self.program.plan.settings.ranks or self.program.plan.is_command:
            return 1
        longest = self._changes_files.get(Length.LONG, True)
        harmless = [
            bool(run.replayed) or not (longest and self._changes_files.get(run.length, True)) for run in runs
        ]
        largest = max([1, *(trial.account.host_bytes for trial in self.trials.values())])
        most = min(len(os.sched_getaffinity(0)), available_bytes() // (_HOST_MARGIN * largest))
        return max(1, min(most, [*harmless, False].index(False)))

    def _do(self, runs: list[Run]) -> None:
        supervisor, timeout = self.supervisor, self.bounds.timeout
        if supervisor.was_interrupted:
            self.trials |= {run: _interrupted(run, self.program.plan.draft) for run in runs}
            return
        folders = [supervisor.new_scratch() for _ in runs]
        plans, tasks = [*map(self._plan, runs)], [*map(self._task, runs, folders)]
        show, label = supervisor.on_progress, "; ".join(map(self._label, runs))
        shown = replace(plans[0], name=label, settings=replace(plans[0].settings, steps=None))
        supervisor.on_progress = lambda _, step: show(shown, step)
        if len(runs) > 1:
            outcomes = [[one] for one in supervisor.run_side_by_side(plans, tasks, timeout=timeout)]
        else:
            ranks = rank_environments(plans[0].settings.ranks) if plans[0].settings.ranks else []
            outcomes = [supervisor.run(plans[0], tasks[0], ranks, timeout=timeout, keep=False)]
        supervisor.on_progress = show
        for run, plan, own, folder in zip(runs, plans, outcomes, folders, strict=True):
            trial = self.trials[run] = self._judge(run, plan, own, folder)
            _log.debug(
                "%s: %s, peak %s, needs %s", self._label(run), trial.end.value, trial.peak, trial.needed
            )
            if trial.is_complete or supervisor.has_changed_files:
                self._changes_files[run.length] = (
                    self._changes_files.get(run.length) or supervisor.has_changed_files
                )
        for run in runs if len(runs) > 1 else ():
            if self.trials[
                run
            ].problem:  # its neighbour may have made a folder first, or taken the host's memory
                self._do([run])

    def _choices(self, run: Run) -> tuple[tuple[str, str | int], ...]:
        span = self.program.target.knobs.span
        return (*run.choices, (span.name, run.value)) if span else run.choices

    def _label(self, run: Run) -> str:
        remedies = " + ".join(name for name in REMEDIES if name in (run.remedies or ()))
        words = [describe(self._choices(run)) or self.program.plan.name, remedies and f"with {remedies}"]
        words += [f"on {run.cards} cards" * (run.cards > 1), "to its end" * (run.length is Length.LONG)]
        return " ".join(filter(None, [*words, "(replay)" * bool(run.replayed)]))

    def _plan(self, run: Run) -> Plan:
        plan = replace(self.program.plan, is_command=self.program.plan.is_command and not run.replayed)
        steps = plan.settings.steps if run.length is Length.SHORT else _ENDLESS
        return replace(plan, settings=replace(plan.settings, steps=steps, breakdown=run.is_explained))

    def _task(self, run: Run, folder: Path) -> Task:
        bounds, settings = self.bounds, self.program.plan.settings
        if run.replayed and run.card:
            done = self.trials[replace(run, replayed=None)]
            card = replace(run.card, capacity=_REPLAY_MARGIN * done.reserved)
            known = done.peak, done.account.room - done.account.communicator_bytes
            arguments = (done.account.requests, run.replayed, known, folder)
            return Task("memleak.agent.fit.requests:replay", arguments, without_headroom(card, 0))
        order = Order(
            folder,
            settings.warmup + (settings.steps or 0),
            run.length,
            0 if run.card else bounds.headroom,
            bounds.bytes_per_communicator,
            bounds.limits.get("peak_bytes"),
            run.remedies,
        )
        environment = without_headroom(run.card, bounds.headroom) if run.card else {}
        environment |= World(run.cards).environment(1) if run.cards > 1 else {}
        return replace(self.program.task(self._choices(run), order), environment=environment)

    def _judge(self, run: Run, plan: Plan, outcomes: list[Outcome], folder: Path) -> Trial:
        accounts, results = read_accounts(folder), merge(outcomes, plan)
        for name in ("tmp_path", "t"):
            shutil.rmtree(folder / name, ignore_errors=True)
        if results[0].bad_input:
            raise UsageError(results[0].reason)
        if self.supervisor.was_interrupted:
            return _interrupted(run, results[0])
        if run.replayed:
            return Trial(run, End.FITS, results[0], accounts[0] if accounts else Account())
        trial = judge_trial(run, outcomes, results, accounts, self.bounds.limits)
        if plan.is_command and trial.account.covers and not trial.account.is_whole:
            trial.account.covers += ". What the command would start after that program was not run"
        return replace(trial, headroom=self.bounds.headroom)


def _interrupted(run: Run, result: Result) -> Trial:
    return Trial(run, End.INTERRUPTED, result, problem="memleak was interrupted")
