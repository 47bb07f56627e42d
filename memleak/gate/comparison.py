"""Compares a result with its entry in a baseline."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from memleak.gate.baselines import (
    Baseline,
    Entry,
    compared_metrics,
    emulated_card_of,
    kind_of,
    kind_of_result,
)
from memleak.gate.regressions import Change, changes_of, findings_of
from memleak.model.results import TENSOR_METRICS, Result, decide
from memleak.settings import Tolerance


@dataclass(frozen=True)
class Comparison:
    """Everything that a comparison needs besides the result."""

    baseline: Baseline
    tolerances: Mapping[str, Tolerance]
    torch_version: str
    update_command: str
    compares_emulated: bool = False  # with real figures, and with those of other emulated cards
    _said: set[str] = field(default_factory=set, compare=False)  # notes that one result has for all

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

    def apply(
        self, result: Result, key: str, ranks: int | None = None, *, gates_peaks: bool = True
    ) -> Result:
        """Add regressions and notes. What cannot be compared does not pass."""
        entries = self.entries_for(key, emulated_card_of(result))
        if result.verdict == "skipped" and entries:
            return decide(result, doubt=f"It is in the baseline, but was skipped. {result.reason}")
        if result.verdict in ("skipped", "error"):
            return result
        entry = entries.get(kind_of(result.device))
        if obstacle := self._obstacle(result, key, entry, ranks):
            doubt = f"{obstacle} Record it with: {self.update_command}"
            return result if result.verdict == "inconclusive" else decide(result, doubt=doubt)
        assert entry is not None
        changes, excuse = changes_of(result, entry, self.tolerances), _excuse_for_peaks(result, gates_peaks)
        noted = [one for one in changes if excuse and one.has_risen and one.metric in TENSOR_METRICS]
        findings = findings_of([one for one in changes if one not in noted], result, entry)
        notes = [
            *result.notes,
            *(f"{one}. {excuse}" for one in noted[:1]),
            *self._remarks(result, entry, changes),
        ]
        notes += self._changed_conditions(result, entry)
        draft = replace(result, findings=result.findings + findings, notes=notes, baseline=entry.metrics)
        if not findings:
            return draft
        # Only what is ok can be recorded.
        return decide(
            replace(draft, update_command=self.update_command if result.ok else None), doubt=result.reason
        )

    def _remarks(self, result: Result, entry: Entry, changes: list[Change]) -> list[str]:
        notes = []
        if (fallen := "; ".join(str(one) for one in changes if one.has_fallen)) and result.ok:
            notes.append(f"Improved: {fallen}. Update the baseline with: {self.update_command}")
        if new := [one for one in compared_metrics(result) if one not in (*entry.metrics, *self._said)]:
            self._said.update(new)
            notes.append(f"Not in the baseline yet: {', '.join(new)}. Add them with: {self.update_command}")
        return notes

    def _obstacle(self, result: Result, key: str, entry: Entry | None, ranks: int | None) -> str | None:
        if entry is None:
            if kinds := sorted(self.baseline.workloads.get(key, {})):
                recorded = " and ".join(kinds)
                missing = f"The baseline has {key} on {recorded}, but not on {kind_of_result(result)}."
                is_near = any(kind.partition(" ")[0] == kind_of(result.device) for kind in kinds)
                return missing + " Set compare-emulated to compare them anyway." * is_near
            return f"The baseline has no entry for {key}."
        if entry.probe != result.probe:
            return f"The baseline comes from the {entry.probe} probe, this run from the {result.probe} probe."
        if entry.ranks != ranks:
            return f"The baseline was recorded on {entry.ranks} ranks, and this run has {ranks}."
        if gone := [metric for metric in entry.metrics if metric not in result.metrics]:
            return f"The baseline has {gone[0]}, which this run did not measure."
        return (
            None
            if entry.metrics or not compared_metrics(result)
            else f"The baseline has no metrics for {key}."
        )

    def _changed_conditions(self, result: Result, entry: Entry) -> list[str]:
        is_same_torch = entry.torch == self.torch_version.partition("+")[0]  # older entries lack the build
        conditions: dict[str, tuple[object, object]] = {
            "torch": (self.torch_version if is_same_torch else entry.torch, self.torch_version),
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


def _excuse_for_peaks(result: Result, gates_peaks: bool) -> str | None:
    """Say why a rise of tensor memory is no finding of its own, if it is not."""
    leaks = any(
        one.kind in ("growth", "cycle") and one.resource in ("tensor", "graph") for one in result.findings
    )
    if leaks and not result.ok:
        return "That is most likely the leak."
    return (
        None if gates_peaks else "This test checks for leaks. Add a peak limit to make it fail on a rise too."
    )
