"""A script or a command with its arguments, as a target of the gate."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from memleak.analysis.ranks import merge
from memleak.capture.records import Plan, Role
from memleak.model.results import Result
from memleak.settings import Settings
from memleak.supervisor.supervisor import Supervisor
from memleak.system.errors import UsageError
from memleak.system.ranks import rank_environments
from memleak.system.tasks import Task
from memleak.targets import command_of

_REPEATABLE = "memleak.agent.steps.workload_job:make_repeatable"


@dataclass(frozen=True)
class ScriptTarget:
    name: str
    words: Sequence[str]  # a file, a command, or -m and a module, and then the arguments
    folder: Path  # in which it runs
    settings: Settings
    flagged_limits: list[str]

    @property
    def key(self) -> str:
        return self.name

    def run(self, supervisor: Supervisor) -> list[Result]:
        """Return one result for each rank."""
        if supervisor.was_interrupted:
            raise KeyboardInterrupt
        is_module, ranks = self.words[0] == "-m", self.settings.ranks
        file, *arguments = self.words[is_module:]
        plan = Plan(file, self.settings, "The script", Role.SCRIPT, shared_limits=self.flagged_limits)
        plan = replace(plan, command=shlex.join(self.words))
        task = Task("memleak.agent.steps.workload_job:work_on_script", (self.folder, arguments, is_module))
        if words := command_of(self.words, self.folder):
            plan, preparation = replace(plan, is_command=True), Task(_REPEATABLE, ())
            task = Task("memleak.agent.steps.command_job:run_command", (words, preparation, self.folder))
        environments = rank_environments(ranks) if ranks else []
        results = merge(supervisor.run(plan, task, environments, timeout=self.settings.timeout), plan)
        if results[0].bad_input:
            raise UsageError(f"The script called {self.name} cannot run. {results[0].reason}")
        first = results[0].name  # any further programs are told apart by their own names
        return [replace(one, name=self.name + f" ({one.name})" * (one.name != first)) for one in results]
