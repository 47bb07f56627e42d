"""From targets to results: list the workloads, then run each in its own process."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memleak.analysis.expectations import with_expectations
from memleak.analysis.limits import require_measured
from memleak.analysis.ranks import note_differences
from memleak.emulator.labels import with_card
from memleak.model.errors import UsageError
from memleak.model.results import Result
from memleak.runner.jobs import Job
from memleak.runner.supervisor import Supervisor
from memleak.runner.targets import Source, is_plainly_unmarked, sources_of
from memleak.settings import Settings, find_project
from memleak.workload import Mark


@dataclass(frozen=True)
class Workload:
    source: Source
    function: str
    mark: Mark
    settings: Settings

    @property
    def name(self) -> str:
        return f"{self.source.label}:{self.function}"

    @property
    def key(self) -> str:
        """The name in a baseline, which is the same from any working folder."""
        if self.source.path is None:
            return self.name
        project = find_project()
        path = os.path.relpath(os.path.realpath(self.source.path), project.parent if project else Path.cwd())
        return f"{path}:{self.function}"

    @property
    def expected(self) -> list[str]:
        return [] if self.source.function else self.mark.expect


def find_workloads(
    supervisor: Supervisor, targets: Sequence[str], configured: Settings, flags: Mapping[str, Any]
) -> list[Workload | Result]:
    """Flags win over a scenario's mark, and that over the configuration. A failed import gives its Result."""
    settings = configured.updated(**flags)
    by_target = {target: sources_of(target) for target in targets}
    found: dict[str, Workload | Result] = {}
    for target, sources in by_target.items():
        selected: list[Workload | Result] = []
        for source in sources:
            if source.function and is_plainly_unmarked(source) and settings.device in ("auto", "cpu"):
                answer = {source.function: Mark()}  # which spares the user's file a second import
            else:
                (answer,) = supervisor.run(Job(supervisor.new_folder(), source, settings))
            if supervisor.was_interrupted:
                raise KeyboardInterrupt
            if isinstance(answer, Result):
                if answer.bad_input:
                    raise UsageError(answer.reason)
                selected.append(with_card(answer))
                continue
            for function, mark in answer.items():
                marked = configured.updated(
                    steps=mark.steps,
                    ranks=mark.ranks,
                    limits=mark.limits,
                    tolerate=mark.tolerate,
                    ignore=mark.ignore,
                )
                selected.append(Workload(source, function, mark, marked.updated(**flags)))
        if not selected:
            raise UsageError(
                f"No function in {target} is marked with @memleak.scenario. Name one as FILE.py:FUNCTION."
            )
        found |= {item.name: item for item in selected}
    return list(found.values())


def run_workload(
    supervisor: Supervisor,
    workload: Workload | Result,
    *,
    by_device: Mapping[str, Mapping[str, Any]] | None = None,
    snapshot: Path | None = None,
) -> list[Result]:
    """Return one result for each rank."""
    if isinstance(workload, Result):
        return [workload]
    if supervisor.was_interrupted:
        reason = "It did not run, because memleak was interrupted."
        return [with_card(Result(workload.name, "error", reason=reason))]
    job = Job(
        supervisor.new_folder(),
        workload.source,
        workload.settings,
        workload.function,
        workload.mark,
        by_device or {},
        snapshot,
    )
    results = with_expectations(list(map(with_card, supervisor.run(job))), workload.expected)
    if results[0].verdict == "skipped" or results[0].bad_input:
        return [dataclasses.replace(results[0], rank=None)]
    return note_differences(require_measured(results, workload.mark.limits))
