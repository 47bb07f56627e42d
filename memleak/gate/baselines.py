"""The baseline file, and the comparison of results with it."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from memleak.analysis.limits import exactly
from memleak.gate.changes import digest_of
from memleak.model.documents import read_document, to_plain
from memleak.model.results import ALLOCATOR_METRICS, PEAK_METRICS, Finding, Result, decide
from memleak.settings import DEFAULT_TOLERANCE, Tolerance
from memleak.system.errors import UsageError
from memleak.system.files import updating, write_text

# 2 added emulated entries, and 3 breakdowns. A file gets the lowest that will do, for older releases to read.
SCHEMA = 3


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


@dataclass(frozen=True)
class Baseline:
    workloads: dict[str, dict[str, Entry]] = field(default_factory=dict)  # by workload, then device kind


def key_of(name: str, rank: int | None) -> str:
    return name if rank is None else f"{name} (rank {rank})"


def kind_of(device: str | None, emulated_card: str | None = None) -> str:
    """Return the name of an entry: `cpu`, `sim`, `cuda` or, for instance, `cuda (emulated h100)`."""
    kind = (device or "cpu").partition(":")[0]
    return f"{kind} (emulated {emulated_card})" if emulated_card else kind


def _emulated_card(result: Result) -> str | None:
    return result.gpu if result.emulated else None


def kind_of_result(result: Result) -> str:
    return kind_of(result.device, _emulated_card(result))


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


def _compared(result: Result) -> dict[str, float]:
    """Return the metrics to compare. The allocator's differ from one GPU and driver to the next."""
    finite = {name: value for name, value in result.metrics.items() if math.isfinite(value)}
    return {name: value for name, value in finite.items() if name not in ALLOCATOR_METRICS}


def entry_of(result: Result, ranks: int | None, torch_version: str) -> Entry:
    conditions = (result.steps, result.warmup, result.threads, ranks, result.probe, result.cpu_capability)
    entry = Entry(_compared(result), *conditions, torch_version, result.emulated, _emulated_card(result))
    is_of_peak = result.breakdown and result.breakdown.moment == "peak"
    return replace(entry, breakdown=digest_of(result.breakdown)) if is_of_peak else entry


def update_baseline(path: Path, entries: Mapping[tuple[str, str], Entry]) -> None:
    """Write the entries, given by workload and device kind, and keep all others, also another run's."""
    with updating(path):
        _merge_into(path, entries)


def _merge_into(path: Path, entries: Mapping[tuple[str, str], Entry]) -> None:
    workloads = load_baseline(path, None).workloads
    for (name, kind), entry in entries.items():
        workloads.setdefault(name, {})[kind] = entry
    document: dict[str, Any] = {"schema": 1, "workloads": to_plain(workloads)}
    for plain in (plain for kinds in document["workloads"].values() for plain in kinds.values()):
        document["schema"] = max(
            document["schema"], 3 if plain["breakdown"] else 2 if plain["emulated"] else 1
        )
        if not plain["breakdown"]:
            del plain["breakdown"]
        if not plain["emulated"]:
            del plain["emulated"], plain["gpu"]
    write_text(path, json.dumps(document, indent=2, sort_keys=True) + "\n")


def _tolerance_for(metric: str, tolerances: Mapping[str, Tolerance]) -> Tolerance:
    if metric in tolerances:
        return tolerances[metric]
    default = tolerances.get("default", DEFAULT_TOLERANCE)
    # An allowance of some KiB would hide any change in an error rate.
    return default if metric.endswith("_bytes") else replace(default, absolute=0)


@dataclass(frozen=True)
class Comparison:
    """Everything that a comparison needs besides the result."""

    baseline: Baseline
    tolerances: Mapping[str, Tolerance]
    torch_version: str
    update_command: str
    compares_emulated: bool = False  # with real figures, and with those of other emulated cards

    def entries_for(self, key: str, emulated_card: str | None) -> dict[str, Entry]:
        """Return the entries that a run on this card, or on none, may be compared with, by kind of device."""
        kinds = sorted(self.baseline.workloads.get(key, {}).items())  # a real entry comes before the emulated
        found: dict[str, Entry] = {}
        for kind, entry in kinds:
            device = kind.partition(" ")[0]
            if kind == kind_of(device, emulated_card) and entry.gpu == emulated_card:
                found[device] = entry
            elif self.compares_emulated:
                found.setdefault(device, entry)
        return found

    def apply(self, result: Result, key: str, ranks: int | None = None) -> Result:
        """Add regressions and notes. What cannot be compared does not pass."""
        if result.verdict not in ("pass", "fail"):
            return result
        entry = self.entries_for(key, _emulated_card(result)).get(kind_of(result.device))
        if obstacle := self._obstacle(result, key, entry, ranks):
            return decide(result, doubt=f"{obstacle} Record it with: {self.update_command}")
        assert entry is not None
        findings, notes = self.differences(result, entry)
        notes = result.notes + notes + self._changed_conditions(result, entry)
        draft = replace(result, findings=result.findings + findings, notes=notes)
        return replace(decide(draft) if findings else draft, baseline=entry.metrics)

    def _obstacle(self, result: Result, key: str, entry: Entry | None, ranks: int | None) -> str | None:
        if entry is None:
            if kinds := sorted(self.baseline.workloads.get(key, {})):
                recorded = " and ".join(kinds)
                missing = f"The baseline has {key} on {recorded}, but not on {kind_of_result(result)}."
                is_near = any(kind.partition(" ")[0] == kind_of(result.device) for kind in kinds)
                return missing + " Set compare-emulated to compare them all the same." * is_near
            return f"The baseline has no entry for {key}."
        if entry.probe != result.probe:
            return f"The baseline comes from the {entry.probe} probe, this run from the {result.probe} probe."
        if entry.ranks != ranks:
            return f"The baseline was recorded on {entry.ranks} ranks, and this run has {ranks}."
        if gone := [metric for metric in entry.metrics if metric not in result.metrics]:
            return f"The baseline has {gone[0]}, which this run did not measure."
        return None if entry.metrics or not _compared(result) else f"The baseline has no metrics for {key}."

    def differences(self, result: Result, entry: Entry) -> tuple[list[Finding], list[str]]:
        findings, improvements, notes = [], [], []
        for metric, value in _compared(result).items():
            if metric not in entry.metrics:
                notes.append(f"{metric} is not in the baseline yet. Add it with: {self.update_command}")
                continue
            before, tolerance = entry.metrics[metric], _tolerance_for(metric, self.tolerances)
            margin = max(tolerance.relative * abs(before), tolerance.absolute)
            share = f" ({(value - before) / abs(before):+.1%})" if before else ""
            change = f"from {exactly(metric, before)} to {exactly(metric, value)}{share}"
            if value > before + margin:
                figures: dict[str, Any] = {"metric": metric, "value": value, "limit": before + margin}
                finding = Finding("regression", f"{metric} rose {change}.", device=result.device, **figures)
                findings.append(replace(finding, resource="tensor") if metric in PEAK_METRICS else finding)
            elif value < before - margin:
                improvements.append(f"{metric} fell {change}")
        if improvements:
            notes.append(f"Improved: {'; '.join(improvements)}. Lock it in with: {self.update_command}")
        return findings, notes

    def _changed_conditions(self, result: Result, entry: Entry) -> list[str]:
        conditions: dict[str, tuple[object, object]] = {
            "torch": (entry.torch, self.torch_version),
            "steps": (entry.steps, result.steps),
            "threads": (entry.threads, result.threads),
        }
        if entry.emulated or result.emulated:
            gpus = [f"an emulated {one.gpu}" if one.emulated else "a real one" for one in (entry, result)]
            conditions["the GPU as"] = (gpus[0], gpus[1])
        if kind_of(result.device) != "cuda":
            conditions["CPU capability"] = (entry.cpu_capability, result.cpu_capability)
        changed = ((name, then, now) for name, (then, now) in conditions.items() if then != now)
        return ["The baseline was recorded with {} {}, and this run has {}.".format(*one) for one in changed]
