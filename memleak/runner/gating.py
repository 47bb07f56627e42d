"""Runs workloads against a baseline, or to record one."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from memleak.analysis.baselines import Comparison, Entry, entry_of, key_of, kind_of_result, update_baseline
from memleak.emulator.launch import emulated_card
from memleak.model.environment import torch_version
from memleak.model.results import PEAK_METRICS, Result
from memleak.runner.suite import Workload, run_workload
from memleak.supervisor.supervisor import Supervisor

_NOT_RECORDED = "It was not recorded in the baseline."


def record(
    supervisor: Supervisor, workloads: Sequence[Workload | Result], path: Path
) -> tuple[list[Result], int]:
    """Return the results, and how many were written: those ok on every rank, so no leak becomes the norm."""
    entries: dict[tuple[str, str], Entry] = {}
    results = []
    for workload in workloads:
        ranks = run_workload(supervisor, workload)
        if isinstance(workload, Workload) and all(result.ok for result in ranks):
            for result in ranks:
                entry = entry_of(result, workload.settings.ranks, torch_version())
                entries[key_of(workload.key, result.rank), kind_of_result(result)] = entry
            results += ranks
        else:
            results += [dataclasses.replace(result, notes=[*result.notes, _NOT_RECORDED]) for result in ranks]
    if entries:
        update_baseline(path, entries)
    return results, len(entries)


def compare(
    supervisor: Supervisor, workload: Workload | Result, comparison: Comparison, flags: Mapping[str, Any]
) -> list[Result]:
    if isinstance(workload, Result):
        return [workload]
    first_rank = None if workload.settings.ranks is None else 0
    recorded = {
        kind: {name: getattr(entry, name) for name in ("steps", "warmup", "threads") if flags[name] is None}
        for kind, entry in comparison.entries_for(key_of(workload.key, first_rank), emulated_card()).items()
    }
    results = [
        comparison.apply(result, key_of(workload.key, result.rank), workload.settings.ranks)
        for result in run_workload(supervisor, workload, by_device=recorded)
    ]
    risen = {
        f.metric for r in results for f in r.findings if f.kind == "regression" and f.metric in PEAK_METRICS
    }
    if not risen:
        return results
    # Tracing has a cost, so it is left to a second run. A limit of zero makes that one name the lines.
    settings = dataclasses.replace(workload.settings, limits=dict.fromkeys(filter(None, risen), 0))
    traced = run_workload(supervisor, dataclasses.replace(workload, settings=settings), by_device=recorded)
    sites = {(result.rank, finding.metric): finding.sites for result in traced for finding in result.findings}
    return [
        dataclasses.replace(
            result,
            findings=[
                dataclasses.replace(f, sites=sites.get((result.rank, f.metric), []))
                if f.kind == "regression"
                else f
                for f in result.findings
            ],
        )
        for result in results
    ]
