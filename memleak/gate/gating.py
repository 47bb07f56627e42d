"""Runs workloads against a baseline, or to record one."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from memleak.emulator.launch import emulated_card, lone_rank, ranks_in_job
from memleak.gate.baselines import (
    Comparison,
    Entry,
    entry_of,
    key_of,
    kind_of,
    kind_of_result,
    update_baseline,
)
from memleak.gate.changes import explain_regressions
from memleak.model.environment import torch_version
from memleak.model.results import PEAK_METRICS, Finding, Result
from memleak.supervisor.suite import Flags, Found, Workload, run_workload
from memleak.supervisor.supervisor import Supervisor

_NOT_RECORDED = "It was not recorded in the baseline."


def _with_breakdown(found: Found) -> Found:
    return (
        found
        if isinstance(found, Result)
        else replace(found, settings=replace(found.settings, breakdown=True))
    )


def record(supervisor: Supervisor, workloads: Sequence[Found], path: Path) -> tuple[list[Result], int]:
    """Return the results, and how many were written: those ok on every rank, so no leak becomes the norm."""
    entries: dict[tuple[str, str], Entry] = {}
    results = []
    for workload in workloads:
        ranks = run_workload(supervisor, _with_breakdown(workload))
        if isinstance(workload, Workload) and all(result.ok for result in ranks):
            for result in ranks:
                entry = entry_of(result, ranks_in_job(workload.settings.ranks), torch_version())
                entries[key_of(workload.key, result.rank), kind_of_result(result)] = entry
            is_wanted = workload.settings.breakdown
            results += [one if is_wanted or one.findings else replace(one, breakdown=None) for one in ranks]
        else:
            results += [replace(result, notes=[*result.notes, _NOT_RECORDED]) for result in ranks]
    if entries:
        update_baseline(path, entries)
    return results, len(entries)


def compare(supervisor: Supervisor, workload: Found, comparison: Comparison, flags: Flags) -> list[Result]:
    if isinstance(workload, Result):
        return [workload]
    world, ranks = lone_rank(), ranks_in_job(workload.settings.ranks)
    first_rank = world.rank if world else None if ranks is None else 0
    entries = comparison.entries_for(key_of(workload.key, first_rank), emulated_card())
    unset = [name for name in ("steps", "warmup", "threads") if flags[name] is None]
    recorded = {kind: {name: getattr(entry, name) for name in unset} for kind, entry in entries.items()}
    results = run_workload(supervisor, workload, by_device=recorded)
    results = [comparison.apply(r, key_of(workload.key, r.rank), ranks) for r in results]
    regressed = {f.metric for result in results for f in result.findings if f.kind == "regression"}
    risen = regressed.intersection(PEAK_METRICS)
    if not risen:
        return results
    # Tracing has a cost, so it is left to a second run. A limit of zero makes that one name the lines.
    settings = replace(workload.settings, limits=dict.fromkeys(["peak_bytes", *filter(None, risen)], 0))
    traced = run_workload(supervisor, replace(workload, settings=settings), by_device=recorded)
    sites = {(result.rank, finding.metric): finding.sites for result in traced for finding in result.findings}

    def with_sites(finding: Finding, rank: int | None) -> Finding:
        is_regression = finding.kind == "regression"
        return replace(finding, sites=sites.get((rank, finding.metric), [])) if is_regression else finding

    def explained(result: Result) -> Result:
        breakdown = next((one.breakdown for one in traced if one.rank == result.rank), None)
        findings = [with_sites(finding, result.rank) for finding in result.findings]
        known = comparison.entries_for(key_of(workload.key, result.rank), emulated_card())
        entry = known.get(kind_of(result.device))
        result = replace(result, findings=findings, breakdown=breakdown or result.breakdown)
        return explain_regressions(result, entry.breakdown if entry else {})

    return [explained(result) for result in results]
