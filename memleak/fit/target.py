"""What is run for a value: a workload that takes it as an argument, or a script with it in its arguments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from memleak.capture.records import Plan, Role
from memleak.fit.span import Span
from memleak.model.results import Result
from memleak.settings import Settings
from memleak.supervisor.suite import Workload, find_workloads
from memleak.supervisor.supervisor import Supervisor
from memleak.system.errors import UsageError
from memleak.system.tasks import Task
from memleak.targets import Job, refuse_notebook

# The first step makes the optimizer's state, the second is the first with it, and the allocator may need
# two more to settle where its blocks lie.
WARMUP, STEPS = 1, 3


@dataclass(frozen=True)
class Target:
    """What the command line names."""

    text: str
    arguments: Sequence[str]
    is_module: bool
    span: Span
    step_on: str | None

    @property
    def is_script(self) -> bool:
        return self.is_module or bool(self.arguments)

    def validate(self) -> None:
        name, placeholder = self.span.name, self.span.placeholder
        refuse_notebook(self.text)
        if self.is_script and not any(placeholder in argument for argument in self.arguments):
            problem = f"No argument of {self.text} has {placeholder} in it, so the value would go nowhere."
            raise UsageError(f"{problem} memleak's own options go before {self.text}.")
        if not self.is_script and self.step_on:
            raise UsageError("--step-on is for a script. A workload's steps are its calls or its yields.")
        # Importing a script to look for marks would run it.
        if (
            not self.is_script
            and (file := Path(self.text)).is_file()
            and b"scenario" not in file.read_bytes()
        ):
            as_script = f"{self.text} --{name.replace('_', '-')} {placeholder}"
            advice = f"Write {self.text}:FUNCTION, or for a script something like `{as_script}`."
            raise UsageError(f"Nothing says where {name} goes in {self.text}. {advice}")


@dataclass(frozen=True)
class Program:
    """A target that was found, with the plan for each of its runs."""

    target: Target
    plan: Plan
    workload: Workload | None  # None for a script

    def task(self, value: int, scratch: Path) -> Task:
        span, workload = self.target.span, self.workload
        if workload is None:
            arguments = [one.replace(span.placeholder, str(value)) for one in self.target.arguments]
            return Task("memleak.agent.steps.script_job:run_script", (arguments, self.target.is_module))
        for folder in ("tmp_path", "t"):
            (scratch / folder).mkdir()
        job = Job(scratch, workload.source, workload.function, workload.mark, varied={span.name: value})
        return Task("memleak.agent.steps.workload_job:work", (job,))


def find_program(
    supervisor: Supervisor, target: Target, configured: Settings, flags: dict[str, Any]
) -> Program | Result:
    """A failed import gives its Result."""
    if target.is_script:
        settings = _shortened(replace(configured, ranks=None).updated(**flags), flags)
        return Program(target, Plan(target.text, settings, "The script", Role.SCRIPT, target.step_on), None)
    found = find_workloads(supervisor, [target.text], configured, flags)
    if len(found) > 1:
        names = ", ".join(one.name for one in found)
        raise UsageError(f"{target.text} stands for {len(found)} workloads. Name one of: {names}.")
    if isinstance(found[0], Result):
        return found[0]
    return Program(target, Plan(found[0].name, _shortened(found[0].settings, flags)), found[0])


def _shortened(settings: Settings, flags: dict[str, Any]) -> Settings:
    """The steps and limits of a mark or the configuration are there to judge one size, so none applies.

    Any run may turn out to be the edge, so each has a breakdown.
    """
    short = replace(settings, warmup=WARMUP, steps=STEPS, limits={}, breakdown=True)
    return short.updated(warmup=flags["warmup"], steps=flags["steps"])
