"""From targets to results: list the workloads, then run each in its own process."""

import os
import pickle
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from memleak.analysis.ranks import merge
from memleak.capture.records import Plan
from memleak.emulator.labels import with_card
from memleak.model.results import Result
from memleak.settings import Settings, project_folder
from memleak.supervisor.supervisor import Supervisor
from memleak.system.errors import UsageError
from memleak.system.ranks import rank_environments
from memleak.system.tasks import Task
from memleak.targets import ByDevice, Job, Source, is_plainly_unmarked, sources_of
from memleak.workload import Mark

PRELOAD = "memleak.agent.steps.workload_job:preload"


@dataclass(frozen=True)
class Workload:
    """One function to measure, with the settings that apply to it."""

    source: Source
    function: str
    mark: Mark
    settings: Settings
    flagged_limits: list[str]

    @property
    def name(self) -> str:
        return f"{self.source.label}:{self.function}"

    @property
    def key(self) -> str:
        """The name in a baseline, which is the same from any working folder."""
        return f"{key_of_path(self.source.path)}:{self.function}" if self.source.path else self.name


def key_of_path(path: str) -> str:
    return os.path.relpath(os.path.realpath(path), project_folder())


Flags = Mapping[str, Any]
Found = Workload | Result  # the latter, of a failed import


def find_workloads(
    supervisor: Supervisor, targets: Sequence[str], configured: Settings, flags: Flags
) -> list[Found]:
    """Flags win over a scenario's mark, and that over the configuration. A failed import gives its Result."""
    settings = configured.updated(**flags)
    by_target = {target: sources_of(target) for target in targets}
    found: dict[str, Found] = {}
    for target, sources in by_target.items():
        selected: list[Found] = []
        for source in sources:
            answer = _list(supervisor, source, settings)
            if supervisor.was_interrupted:
                raise KeyboardInterrupt
            if isinstance(answer, Result):
                if answer.bad_input:
                    raise UsageError(answer.reason)
                selected.append(answer)
                continue
            for function, mark in answer.items():
                marked = configured.updated(steps=mark.steps, ranks=mark.ranks, limits=mark.limits)
                marked = marked.updated(tolerate=mark.tolerate, ignore=mark.ignore, strict=mark.strict)
                selected.append(Workload(source, function, mark, marked.updated(**flags), [*flags["limits"]]))
        if not selected:
            advice = "Name one as FILE.py:FUNCTION."
            raise UsageError(f"No function in {target} is marked with @memleak.scenario. {advice}")
        found |= {item.name: item for item in selected}
    return list(found.values())


def _list(supervisor: Supervisor, source: Source, settings: Settings) -> dict[str, Mark] | Result:
    """Return the marks of the functions that a source selects, or the result of its failed import."""
    if source.function and is_plainly_unmarked(source) and settings.device in ("auto", "cpu"):
        return {source.function: Mark()}  # which spares the user's file a second import
    job = Job(supervisor.new_scratch(), source)
    (result,) = _run(supervisor, Plan(":".join(filter(None, [source.label, source.function])), settings), job)
    marks = job.scratch / "marks"
    return pickle.loads(marks.read_bytes()) if marks.exists() else result


def _run(supervisor: Supervisor, plan: Plan, job: Job) -> list[Result]:
    folders = [job.scratch / "tmp_path", job.scratch / "t"]  # a short name, since sockets are made below it
    for folder in folders:
        folder.mkdir()
    ranks = rank_environments(plan.settings.ranks) if job.function and plan.settings.ranks else []
    task = Task("memleak.agent.steps.workload_job:work", (job,))
    outcomes = supervisor.run(plan, task, ranks, timeout=plan.settings.timeout, keep=bool(job.function))
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    return merge(outcomes, plan)


def run_workload(
    supervisor: Supervisor,
    found: Found,
    *,
    by_device: ByDevice | None = None,
    snapshot: Path | None = None,
    keeps_levels: bool = False,
) -> list[Result]:
    """Return one result for each rank."""
    if isinstance(found, Result):
        return [found]
    if supervisor.was_interrupted:
        reason = "It did not run, because memleak was interrupted."
        return [with_card(Result(found.name, "error", reason=reason))]
    source, mark = found.source, found.mark
    expected = [] if source.function else mark.expect
    plan = Plan(found.name, found.settings, snapshot=snapshot, expected=expected, keeps_levels=keeps_levels)
    plan = replace(plan, own_limits=[*mark.limits], shared_limits=found.flagged_limits)
    job = Job(supervisor.new_scratch(), source, found.function, mark, by_device or {})
    return _run(supervisor, plan, job)
