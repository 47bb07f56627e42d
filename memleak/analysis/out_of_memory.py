"""The finding about a job that ran out of memory: which of four things it was, and the next move."""

import signal
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from memleak.analysis.trend import LEAST_STEPS
from memleak.capture.file import Recording
from memleak.capture.kinds import TENSOR, fragmentation_hint
from memleak.capture.records import Cause, Ending, Plan, Shortage
from memleak.model.results import COUNTED_RESOURCES, Finding, Reason, Result
from memleak.model.units import format_bytes

_LARGE_SHARE = 1 / 10  # of the memory. Less than that is not what has filled it
_UNUSUAL = 1.1  # times the most that an earlier step took
_MOST_HOLDERS = 5
_HANDLED = "Leave the `except` block before trying again: set a flag in it, and retry after it."
_LARGE_INPUT = (
    "Find what is different about this input. Cap its length or size, or batch by size and not by count."
)
_LARGE_ON_HOST = "Keep less in the largest holders, use fewer workers, or give the job more memory."


def mark_fatal(recording: Recording, children: Sequence[Recording], ending: Ending | None) -> None:
    """Set `has_run_out` in each recording whose shortage is what the job has died of."""
    is_unfinished = ending is not None and not recording.header.is_finished
    has_died = bool(recording.status.failure or (ending and ending.has_job_failed))
    has_died |= bool(is_unfinished and ending and ending.exit_code not in (0, -signal.SIGTERM))
    for one in (recording, *children):
        shortage, status = one.status.shortage, one.status
        if shortage is None or one.has_run_out:
            continue
        if shortage.device != "host" or shortage.request:  # a program may catch the error and go on
            one.has_run_out = has_died and shortage.is_last_event(status.progress, one.header.step)
        elif ending and not one.header.is_finished:
            is_killed = ending.exit_code == -signal.SIGKILL and ending.cause is Cause.ITSELF
            is_plausible = is_killed if one is recording else has_died and ending.has_kernel_killed
            one.has_run_out = bool(is_plausible) and ending.has_kernel_killed is not False


def with_shortages(draft: Result, recording: Recording, children: Sequence[Recording]) -> Result:
    """Put the finding in front, with the breakdown and the holders of its moment."""
    short = [(one, one.status.shortage) for one in (recording, *children) if one.status.shortage]
    for one, shortage in short:
        if one.has_run_out and shortage:
            return _with_finding(draft, one, shortage, recording.plan)
    notes = [_survived(one, shortage) for one, shortage in short[:1] if shortage]
    return replace(draft, notes=draft.notes + notes)


def _survived(recording: Recording, shortage: Shortage) -> str:
    child, site = recording.status.child, shortage.site
    who = child.name if child else recording.plan.subject
    top = "".join(
        f" The largest holder was {one.path}, with {format_bytes(one.bytes)}." for one in shortage.holders[:1]
    )
    if shortage.request is None:
        return f"{who} had only {format_bytes(shortage.free)} of the host's memory left at one point.{top}"
    place = f" at {site.file}:{site.line}" if site else ""
    size = format_bytes(shortage.request)
    return f"{who} failed to allocate {size} on {shortage.device}{place}, and continued.{top}"


def _with_finding(draft: Result, recording: Recording, shortage: Shortage, plan: Plan) -> Result:
    status, breakdown, findings = recording.status, shortage.breakdown, draft.findings
    is_loading = status.progress.counts_seconds and breakdown is not None
    if is_loading and breakdown and 2 * breakdown.categories.get("parameters", 0) > breakdown.bytes:
        findings = [one for one in findings if one.kind != "growth"]  # a model that is being built
    leaks = [one for one in findings if _fills(one, shortage.device)]
    leaked = sum(one.per_step or 0 for one in leaks) * status.progress.taken
    if shortage.device != "host":
        floors = next(
            (one.values for one in recording.series_of(TENSOR) if one.device == shortage.device), [0]
        )
        leaked = min(leaked, max(floors) - min(floors)) or _early_growth(floors, recording)
    cause, why, hint = _cause(shortage, leaked, status.expandable_setting, plan)
    others = ", ".join(f"{one.path} has {format_bytes(one.bytes)}" for one in shortage.others)
    words = [_event(shortage), why, others and f"Other processes use the card too: {others}."]
    holders = [f"{one.path}  {format_bytes(one.bytes)}" for one in shortage.holders[:_MOST_HOLDERS]]
    finding = Finding(
        "out_of_memory",
        (f"In {status.child.name}: " if status.child else "") + " ".join(filter(None, words)),
        "resident" if shortage.device == "host" else "tensor",
        shortage.device,
        sites=[shortage.site] if shortage.site else [],
        retainers=holders,
        hint=hint,
        value=shortage.request,
        limit=shortage.capacity,
        process=status.child.name if status.child else None,
        cause=cause,
    )
    if draft.has_run_out and breakdown and breakdown.moment == "after-out-of-memory":
        breakdown = draft.breakdown  # which a journal may have of the moment itself
    draft = replace(draft, breakdown=breakdown or draft.breakdown, holders=shortage.holders)
    return replace(draft, findings=[finding, *findings], device=draft.device or shortage.device)


def _early_growth(floors: list[int], recording: Recording) -> int:
    """Return what a job has gained that filled the card in too few steps for any finding about growth."""
    gains = [after - before for before, after in pairwise(floors[1:])]  # the first step makes the state
    is_early = recording.steps < LEAST_STEPS and not recording.status.progress.counts_seconds
    return sum(gains) if is_early and len(gains) >= 2 and 2 * min(gains) > max(gains) else 0


def _fills(finding: Finding, device: str) -> bool:
    if finding.kind not in ("growth", "cycle") or finding.resource in (*COUNTED_RESOURCES, "checkpoint"):
        return False
    return finding.device in (("host", "cpu") if device == "host" else (device,))


def _event(shortage: Shortage) -> str:
    free, capacity = format_bytes(shortage.free), format_bytes(shortage.capacity)
    if shortage.request is None:
        return f"The host ran out of memory. This was recorded with {free} of {capacity} left."
    where = "The host" if shortage.device == "host" else shortage.device
    request = format_bytes(shortage.request)
    return f"{where} ran out of memory: {request} was requested, with {free} of {capacity} free."


def _cause(shortage: Shortage, leaked: float, expandable: str | None, plan: Plan) -> tuple[Reason, str, str]:
    """Return the cause, a sentence about it, and the hint. The largest waste that explains it comes first."""
    large, request = _LARGE_SHARE * shortage.capacity, shortage.request or 0
    if shortage.handled >= large:
        held = format_bytes(shortage.handled)
        return "leak", f"The traceback of the exception that is being handled still holds {held}.", _HANDLED
    leak: tuple[Reason, str, str] = (
        "leak",
        f"It is a leak, which had taken {format_bytes(min(leaked, shortage.capacity))} by then.",
        "Find out why the holder that grows is never emptied. Clear it, bound it, or keep only a summary.",
    )
    if leaked >= large:
        return leak
    if shortage.unused >= large and request <= shortage.unused + shortage.free:
        unused = format_bytes(shortage.unused)
        why = f"It is fragmentation: the allocator had {unused} more, but only in smaller pieces."
        return "fragmentation", why, fragmentation_hint(expandable)
    if shortage.usual_rise and shortage.rise > _UNUSUAL * shortage.usual_rise:
        rise, usual = format_bytes(shortage.rise), format_bytes(shortage.usual_rise)
        why = f"One input was unusually large. Its step needed {rise} or more, and others at most {usual}."
        return "large_input", why, _LARGE_INPUT
    if leaked and leaked >= request - shortage.free:
        return leak
    if shortage.device == "host":
        return "too_large", "The job is too large for the host.", _LARGE_ON_HOST
    command = f"memleak fit {plan.command or plan.name}"
    if shortage.is_outside_step and shortage.in_graphs >= large:
        why = f"Autograd graphs held {format_bytes(shortage.in_graphs)}, outside the training step."
        return "too_large", why, f"If this is an evaluation, run it under torch.no_grad(). Or run: {command}"
    return "too_large", "The job is too large for this card.", f"See what would make it fit: {command}"
