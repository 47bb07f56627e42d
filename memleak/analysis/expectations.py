"""Judges results against what their scenario expects."""

import dataclasses
from collections.abc import Sequence

from memleak.model.results import Result


def with_expectations(ranks: Sequence[Result], expected: Sequence[str]) -> list[Result]:
    """Set `expected` and `ok` on the results of one workload. A finding on any rank counts for all."""
    findings = [finding for result in ranks for finding in result.findings]
    all_appeared = all(any(finding.matches(wanted) for finding in findings) for wanted in expected)
    is_complete = all(result.verdict in ("pass", "fail") for result in ranks)

    def judged(result: Result) -> Result:
        no_others = all(any(map(finding.matches, expected)) for finding in result.findings)
        # A rank without a verdict may be the one that would have shown the finding.
        ok = result.verdict in ("pass", "fail") and no_others and (all_appeared or not is_complete)
        return dataclasses.replace(result, expected=list(expected), ok=ok)

    return [judged(result) for result in ranks]
