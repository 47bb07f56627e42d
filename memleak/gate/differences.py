"""Compares two saved reports, for `memleak diff`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from memleak.gate.baselines import entry_of, key_of, kind_of_result
from memleak.gate.regressions import changes_of, findings_of
from memleak.model.breakdown import CATEGORY_METRICS
from memleak.model.results import PEAK_METRICS, Finding, Result, decide
from memleak.settings import Tolerance


def compare_results(
    old: Sequence[Result], new: Sequence[Result], tolerances: Mapping[str, Tolerance]
) -> list[Result]:
    """Return a result for each workload of either. Two single results are compared whatever their names."""
    if len(old) == len(new) == 1:
        return [_compare(old[0], new[0], tolerances)]
    earlier = {key_of(one.name, one.rank): one for one in old}
    results = []
    for result in new:
        before = earlier.pop(key_of(result.name, result.rank), None)
        results.append(_compare(before, result, tolerances) if before else _alone(result, "second"))
    return results + [_alone(result, "first") for result in earlier.values()]


def _alone(result: Result, file: str) -> Result:
    draft = Result(result.name, result.verdict, device=result.device, rank=result.rank)
    return decide(draft, doubt=f"Only the {file} file has it, so it was not compared.")


def _problem(finding: Finding) -> tuple[str, str | None]:
    return finding.kind, finding.metric or finding.resource


def _compare(old: Result, new: Result, tolerances: Mapping[str, Tolerance]) -> Result:
    if old.verdict == new.verdict == "skipped":
        return new
    known = set(map(_problem, old.findings))
    findings = [one for one in new.findings if one.kind != "regression" and _problem(one) not in known]
    draft = replace(
        new,
        expected=[],
        findings=findings,
        notes=[],
        baseline={},
        bad_input=False,
        coverage=None,
        update_command=None,
    )
    is_said = any(one.kind == "out_of_memory" for one in findings)
    if new.has_run_out and old.verdict != "error" and not (old.has_run_out or is_said):
        findings.append(
            Finding("regression", "It runs out of memory, and did not before.", "tensor", new.device)
        )
    for file, result in (("second", new), ("first", old)):
        if result.verdict in ("error", "skipped"):
            return decide(draft, doubt=f"The {file} file has no figures to compare: {result.reason}")

    entry = entry_of(old, None, "")
    findings += findings_of(changes_of(new, entry, tolerances), new, entry)
    draft = replace(draft, baseline=entry.metrics, notes=_notes(old, new, findings))
    doubt = None if entry.metrics else "The first file has no metrics for it."
    measured = [*new.metrics, *CATEGORY_METRICS]  # which only --breakdown gives
    if gone := [metric for metric in entry.metrics if metric not in measured]:
        doubt = f"The first file has {gone[0]}, which the second lacks."
    if old.probe != new.probe and "python" in (old.probe, new.probe):
        doubt = "Only one of the two was counted by the python probe, which misses temporaries."
    return decide(draft, doubt=doubt)


def _notes(old: Result, new: Result, findings: Sequence[Finding]) -> list[str]:
    notes = []
    is_unexplained = any(one.metric in PEAK_METRICS and not one.sites for one in findings)
    if is_unexplained and not (old.breakdown and new.breakdown):
        notes.append("To see which lines changed, measure both with --breakdown.")
    if kind_of_result(old) != kind_of_result(new):
        notes.append(f"The first ran on {kind_of_result(old)}, and the second on {kind_of_result(new)}.")
    if new.verdict == "inconclusive":
        notes.append(f"Only the metrics were compared, since the second had no verdict: {new.reason}")
    known = set(map(_problem, old.findings))
    return notes + [f"In both files: {one.message}" for one in new.findings if _problem(one) in known]
