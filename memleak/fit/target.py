"""What is run: a workload that takes the knobs as arguments, or a script that has them in its arguments."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from memleak.capture.fit_runs import Order
from memleak.capture.records import Plan, Role
from memleak.fit.knobs import Choices, Knobs
from memleak.model.results import Result
from memleak.settings import Settings
from memleak.supervisor.suite import Workload, find_workloads
from memleak.supervisor.supervisor import Supervisor
from memleak.system.errors import UsageError
from memleak.system.tasks import Task
from memleak.targets import Job, command_of, refuse_notebook

# The first step makes the optimizer's state, the second is the first with it, and the allocator may need
# two more to settle where its blocks lie.
WARMUP, STEPS = 1, 3
_TRIAL = "memleak.agent.fit.trial:work"
_MARK = re.compile(rb"(?m)^\s*@(\w+\.)*scenario\b")


@dataclass(frozen=True)
class Target:
    """What the command line names."""

    text: str
    arguments: Sequence[str]
    is_module: bool
    knobs: Knobs
    step_on: str | None

    @property
    def command(self) -> list[str] | None:
        """What to execute, if it is no Python file or module."""
        if self.is_module or not (self.arguments or Path(self.text).is_file()):
            return None
        return command_of([self.text, *self.arguments])

    @property
    def is_script(self) -> bool:
        """A command is one too. Importing a file to look for marks would run it, so its text decides."""
        file = Path(self.text)
        return (
            self.is_module or bool(self.arguments) or (file.is_file() and not _MARK.search(file.read_bytes()))
        )

    def validate(self) -> None:
        refuse_notebook(self.text)
        if not self.is_script and self.step_on:
            raise UsageError("--step-on is for a script. A workload's steps are its calls or its yields.")
        for name in self.knobs.names if self.is_script else ():
            if not (self.arguments or self.is_module):
                as_script = f"{self.text} --{name.replace('_', '-')} {{{name}}}"
                advice = f"Write {self.text}:FUNCTION, or for a script something like `{as_script}`."
                raise UsageError(f"Nothing says where {name} goes in {self.text}. {advice}")
            if not any(f"{{{name}}}" in argument for argument in self.arguments):
                problem = f"No argument of {self.text} has {{{name}}} in it, so the value would not be used."
                raise UsageError(f"{problem} memleak's own options go before {self.text}.")


@dataclass(frozen=True)
class Program:
    """A target that was found, with the plan of a short run."""

    target: Target
    plan: Plan
    workload: Workload | None  # None for a script

    def task(self, choices: Choices, order: Order) -> Task:
        arguments, scratch = self.target.command or list(self.target.arguments), order.folder
        for name, value in choices:
            arguments = [one.replace(f"{{{name}}}", str(value)) for one in arguments]
        if self.plan.is_command:
            preparation = Task("memleak.agent.fit.trial:prepare", (order,))
            return Task("memleak.agent.steps.command_job:run_command", (arguments, preparation))
        if (workload := self.workload) is None:
            script = Task("memleak.agent.steps.script_job:run_script", (arguments, self.target.is_module))
            return Task(_TRIAL, (script, order))
        for folder in ("tmp_path", "t"):
            (scratch / folder).mkdir()
        varied = {name: _as_argument(value) for name, value in choices}
        job = Job(scratch, workload.source, workload.function, workload.mark, varied=varied)
        return Task(_TRIAL, (Task("memleak.agent.steps.workload_job:work", (job,)), order))


def _as_argument(value: str | int) -> object:
    """`False` and `0.5` are meant as Python means them, and `bf16` as text."""
    try:
        return ast.literal_eval(str(value))
    except (ValueError, SyntaxError):
        return value


def find_program(
    supervisor: Supervisor, target: Target, configured: Settings, flags: dict[str, Any]
) -> Program | Result:
    """A failed import gives its Result."""
    if target.is_script:
        settings = _shortened(replace(configured, ranks=None).updated(**flags), flags)
        plan = Plan(target.text, settings, "The script", Role.SCRIPT, target.step_on, has_reduced_card=True)
        return Program(target, replace(plan, is_command=bool(target.command)), None)
    found = find_workloads(supervisor, [target.text], configured, flags)
    if len(found) > 1:
        names = ", ".join(one.name for one in found)
        raise UsageError(f"{target.text} has {len(found)} workloads. Name one of: {names}.")
    if isinstance(found[0], Result):
        return found[0]
    plan = Plan(found[0].name, _shortened(found[0].settings, flags), has_reduced_card=True)
    return Program(target, plan, found[0])


def _shortened(settings: Settings, flags: dict[str, Any]) -> Settings:
    """The steps and limits of a mark or the configuration are there to judge one size, so none applies.

    Any run may turn out to be the edge, so each has a breakdown.
    """
    short = replace(settings, warmup=WARMUP, steps=STEPS, limits={}, breakdown=True)
    return short.updated(warmup=flags["warmup"], steps=flags["steps"])
