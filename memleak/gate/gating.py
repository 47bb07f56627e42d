"""Runs workloads and scripts against a baseline, or to record one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from memleak.emulator.launch import emulated_card, lone_rank, ranks_in_job
from memleak.gate.baselines import Entry, entry_of, key_of, kind_of_result
from memleak.gate.comparison import Comparison
from memleak.gate.scripts import ScriptTarget
from memleak.model.environment import torch_version
from memleak.model.results import PEAK_METRICS, Finding, Result
from memleak.supervisor.suite import Flags, Workload, run_workload
from memleak.supervisor.supervisor import Supervisor
from memleak.targets import ByDevice

Target = Workload | ScriptTarget
_NOT_RECORDED = "It was not recorded in the baseline."


def _run(supervisor: Supervisor, target: Target, recorded: ByDevice, **changes: Any) -> list[Result]:
    """A breakdown gives each category's level, so every run has one."""
    target = replace(target, settings=replace(target.settings, breakdown=True, **changes))
    if isinstance(target, Workload):
        return run_workload(supervisor, target, by_device=recorded)
    conditions = recorded.get(target.settings.device.partition(":")[0]) or next(iter(recorded.values()), {})
    return replace(target, settings=target.settings.updated(**conditions)).run(supervisor)


def _key(target: Target, result: Result) -> str:
    """A command may run several programs, each of which has an entry."""
    return key_of(result.name if isinstance(target, ScriptTarget) else target.key, result.rank)


def _as_asked(result: Result, target: Target) -> Result:
    is_wanted = target.settings.breakdown or result.findings or result.has_run_out
    return result if is_wanted else replace(result, breakdown=None)


def measure(
    supervisor: Supervisor, targets: Sequence[Target | Result]
) -> tuple[list[Result], dict[tuple[str, str], Entry]]:
    """Return the results, and the entries of those that are ok on every rank, so no leak becomes the norm."""
    entries: dict[tuple[str, str], Entry] = {}
    results = []
    for target in targets:
        ranks = [target] if isinstance(target, Result) else _run(supervisor, target, {})
        if isinstance(target, Result) or not all(result.ok for result in ranks):
            results += [replace(result, notes=[*result.notes, _NOT_RECORDED]) for result in ranks]
            continue
        ran_to_end = isinstance(target, ScriptTarget) and target.settings.steps is None
        for result in ranks:
            entry = entry_of(result, ranks_in_job(target.settings.ranks), torch_version())
            entries[_key(target, result), kind_of_result(result)] = replace(entry, ran_to_end=ran_to_end)
            results.append(_as_asked(result, target))
    return results, entries


def compare(
    supervisor: Supervisor, target: Target | Result, comparison: Comparison, flags: Flags
) -> list[Result]:
    if isinstance(target, Result):
        return [target]
    world, ranks = lone_rank(), ranks_in_job(target.settings.ranks)
    first_rank = world.rank if world else None if ranks is None else 0
    entries = comparison.entries_for(key_of(target.key, first_rank), emulated_card())
    if not entries and isinstance(target, ScriptTarget):  # which may start its ranks itself
        entries = comparison.entries_for(key_of(target.key, 0), emulated_card())
    recorded = {kind: _conditions(entry, flags) for kind, entry in entries.items()}
    results = _run(supervisor, target, recorded)
    results = [_as_asked(comparison.apply(one, _key(target, one), ranks), target) for one in results]
    unexplained = {
        finding.metric for result in results for finding in result.findings if _lacks_lines(finding)
    }
    if not unexplained:
        return results
    # Another run, with a limit of zero, at least names the lines that hold the most.
    traced = _run(supervisor, target, recorded, limits=dict.fromkeys(unexplained, 0))
    sites = {(result.rank, finding.metric): finding.sites for result in traced for finding in result.findings}

    def with_sites(finding: Finding, rank: int | None) -> Finding:
        return (
            replace(finding, sites=sites.get((rank, finding.metric), []))
            if _lacks_lines(finding)
            else finding
        )

    return [
        replace(one, findings=[with_sites(finding, one.rank) for finding in one.findings]) for one in results
    ]


def _conditions(entry: Entry, flags: Flags) -> dict[str, Any]:
    names = ("warmup", "threads") if entry.ran_to_end else ("steps", "warmup", "threads")
    return {name: getattr(entry, name) for name in names if flags[name] is None}


def _lacks_lines(finding: Finding) -> bool:
    return finding.kind == "regression" and finding.metric in PEAK_METRICS and not finding.sites
