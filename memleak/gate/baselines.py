"""The baseline file."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from memleak.gate.changes import digest_of, levels_of
from memleak.model.documents import read_document, to_plain
from memleak.model.results import ALLOCATOR_METRICS, Result
from memleak.system.errors import UsageError
from memleak.system.files import updating, write_text

SCHEMA = 4
_OPTIONAL = ("emulated", "gpu", "breakdown", "levels", "recomputes", "ran_to_end")  # left out when empty


@dataclass(frozen=True)
class Entry:
    """What one workload measured on one kind of device, and under which conditions."""

    metrics: dict[str, float]
    steps: int
    warmup: int
    threads: int | None
    ranks: int | None
    probe: str | None
    cpu_capability: str | None
    torch: str
    emulated: bool = False
    gpu: str | None = None  # the emulated card
    breakdown: dict[str, int] = field(default_factory=dict)  # of the peak, as `digest_of` gives it
    levels: dict[str, dict[str, int]] = field(default_factory=dict)  # the same for other metrics
    recomputes: bool = False
    ran_to_end: bool = False  # a script, whose `steps` are its own

    def digest_for(self, metric: str) -> dict[str, int] | None:
        return self.breakdown or None if metric == "peak_bytes" else self.levels.get(metric)


@dataclass(frozen=True)
class Baseline:
    workloads: dict[str, dict[str, Entry]] = field(default_factory=dict)  # by workload, then device kind


def key_of(name: str, rank: int | None) -> str:
    return name if rank is None else f"{name} (rank {rank})"


def kind_of(device: str | None, emulated_card: str | None = None) -> str:
    """Return the name of an entry: `cpu`, `sim`, `cuda` or, for instance, `cuda (emulated h100)`."""
    kind = (device or "cpu").partition(":")[0]
    return f"{kind} (emulated {emulated_card})" if emulated_card else kind


def emulated_card_of(result: Result) -> str | None:
    return result.gpu if result.emulated else None


def kind_of_result(result: Result) -> str:
    return kind_of(result.device, emulated_card_of(result))


def load_baseline(path: Path, update_command: str | None) -> Baseline:
    """With an `update_command` to recommend, a missing file is an error. Without, it is an empty baseline."""
    if not path.exists() or not (update_command or path.stat().st_size):
        if update_command:
            raise UsageError(f"There is no baseline at {path}. Record one with: {update_command}")
        return Baseline()
    baseline = read_document(path, Baseline, what="baseline", schema=SCHEMA, strict=True)
    invalid = f"{path} is not a valid baseline"
    for name, kinds in baseline.workloads.items():
        for entry in kinds.values():
            if bad := [metric for metric, value in entry.metrics.items() if not math.isfinite(value)]:
                raise UsageError(f"{invalid}: {bad[0]} of {name} is not a finite number.")
            if min(entry.steps, entry.warmup, (entry.threads or 1) - 1) < 0:
                raise UsageError(f"{invalid}: {name} has negative steps or threads.")
    return baseline


def compared_metrics(result: Result) -> dict[str, float]:
    """Return the metrics to compare. The allocator's differ from one GPU and driver to the next."""
    finite = {name: value for name, value in result.metrics.items() if math.isfinite(value)}
    return {name: value for name, value in finite.items() if name not in ALLOCATOR_METRICS}


def entry_of(result: Result, ranks: int | None, torch_version: str) -> Entry:
    conditions = (result.steps, result.warmup, result.threads, ranks, result.probe, result.cpu_capability)
    entry = Entry(
        compared_metrics(result), *conditions, torch_version, result.emulated, emulated_card_of(result)
    )
    digests = {metric: digest_of(level) for metric, level in levels_of(result).items()}
    peak = digests.pop("peak_bytes", {})
    return replace(entry, breakdown=peak, levels=digests, recomputes=bool(result.recomputes))


def update_baseline(
    path: Path, entries: Mapping[tuple[str, str], Entry], dropped: Collection[tuple[str, str]] = ()
) -> None:
    """Write the entries, by workload and device kind. All others that are not `dropped` stay."""
    with updating(path):
        _merge_into(path, entries, dropped)


def _merge_into(
    path: Path, entries: Mapping[tuple[str, str], Entry], dropped: Collection[tuple[str, str]]
) -> None:
    workloads = load_baseline(path, None).workloads
    for name, kind in dropped:
        workloads.get(name, {}).pop(kind, None)
    workloads = {name: kinds for name, kinds in workloads.items() if kinds}
    for (name, kind), entry in entries.items():
        workloads.setdefault(name, {})[kind] = entry
    document: dict[str, Any] = {"schema": SCHEMA, "workloads": to_plain(workloads)}
    for plain in (plain for kinds in document["workloads"].values() for plain in kinds.values()):
        for name in _OPTIONAL:
            if not plain[name]:
                del plain[name]
    write_text(path, json.dumps(document, indent=2, sort_keys=True) + "\n")
