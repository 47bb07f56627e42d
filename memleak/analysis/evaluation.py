"""Adds what a script's last evaluation shows to its result. What earlier ones keep shows in training."""

from dataclasses import replace

from memleak.analysis.measurement import examine
from memleak.capture.file import Recording
from memleak.model.results import Finding, Result


def with_evaluation(draft: Result, recording: Recording) -> Result:
    """Return the draft with the findings that training did not have already."""
    assert recording.status.child is not None
    own, name = examine(recording)[0], recording.status.child.name
    fresh = [new for new in own.findings if not any(_is_same(old, new) for old in draft.findings)]
    step = f"The steps there are {recording.status.facts.counted}."
    findings = [replace(one, phase=name, message=f"In {name}: {one.message} {step}") for one in fresh]
    series = [replace(one, phase=name) for one in own.series if findings]
    coverage = draft.coverage and replace(draft.coverage, steps=draft.coverage.steps + own.steps)
    return replace(draft, findings=draft.findings + findings, series=draft.series + series, coverage=coverage)


def _is_same(old: Finding, new: Finding) -> bool:
    lines = [{(site.file, site.line) for site in finding.sites} for finding in (old, new)]
    return old.resource == new.resource and (not all(lines) or bool(lines[0] & lines[1]))
