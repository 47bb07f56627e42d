"""Adds what child processes show to their parent's result."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from memleak.analysis.measurement import Examined, examine
from memleak.analysis.piles import judge_piles
from memleak.analysis.trend import MIN_STEPS
from memleak.capture.file import Recording
from memleak.capture.records import Child, Role
from memleak.model import routine_notes
from memleak.model.results import Finding, Result


def with_children(
    draft: Result, doubts: list[str], recordings: Sequence[Recording], *, is_waiting: bool = False
) -> Examined:
    """Return the parent's draft and doubts, with one finding for each fault that siblings share.

    A parent that `is_waiting` has only seconds for steps, which were its set-up if its children do the work.
    """
    children = {one: one.status.child for one in recordings if one.status.child and one.steps}
    drafts = {one: examine(one) for one in children}
    trainers = [one for one in children if one.plan.role is Role.TRAINER]
    if trainers and (is_waiting or not draft.steps):  # it only starts them, as a server or mp.spawn does
        leader = max(trainers, key=lambda one: one.steps)
        lead, doubts = drafts[leader]
        notes = [*lead.notes, routine_notes.STEPS_OF_A_CHILD.format(children[leader].name)]
        own = [one for one in draft.findings if not (is_waiting and one.kind == "growth")]
        draft = replace(lead, findings=own, notes=notes)
        rest = (one for one in trainers if one is not leader and one.steps >= MIN_STEPS)
        doubts = doubts + [f"In {children[one].name}: {doubt}" for one in rest for doubt in drafts[one][1]]

    shared = defaultdict(list)
    for one, child in children.items():
        own = drafts[one][0].findings
        for finding in own + judge_piles(one, own)[0]:
            can_be_freed = finding.kind != "limit" and finding.resource != "copied"
            is_freed = can_be_freed and _is_restarted(one, children)
            fault = (child.group, finding.kind, finding.metric or finding.resource, is_freed)
            shared[fault].append((finding, one))
    findings, notes, series = list(draft.findings), list(draft.notes), list(draft.series)
    for (*_, is_freed), found in shared.items():
        finding, one = max(found, key=lambda pair: (bool(pair[0].sites), pair[1].steps))
        name, others = children[one].name, len({children[one].name for _, one in found}) - 1
        finding = _in_child(finding, name, others, one.status.facts.counted)
        if is_freed:
            place = "".join(f" It is allocated at {site.file}:{site.line}." for site in finding.sites[:1])
            notes.append(
                f"{finding.message}{place} This is not a leak as long as the process is restarted regularly."
            )
        else:
            findings.append(finding)
            named = (replace(s, process=name) for s in one.series)
            series += [s for s in named if s not in series]
    coverage = draft.coverage and replace(draft.coverage, processes=1 + len(children))
    return replace(draft, findings=findings, notes=notes, series=series, coverage=coverage), doubts


def _is_restarted(recording: Recording, children: dict[Recording, Child]) -> bool:
    """Say whether a sibling took its place, or it took that of one that lived about as long."""
    child = children[recording]
    return any(
        sibling.started > recording.header.beat
        or (other.header.beat < child.started and 2 * other.steps >= recording.steps)
        for other, sibling in children.items()
        if sibling.group == child.group and other is not recording
    )


def _in_child(finding: Finding, name: str, others: int, counted: str | None) -> Finding:
    siblings = f" and {others:,} more with the same finding" if others else ""
    steps = f" The steps there are {counted}." if finding.per_step is not None and counted else ""
    return replace(finding, process=name, message=f"In {name}{siblings}: {finding.message}{steps}")
