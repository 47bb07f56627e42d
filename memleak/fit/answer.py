"""Puts what the runs have shown into a result."""

import linecache
import re
from collections.abc import Sequence
from dataclasses import replace

from memleak.capture.fit_runs import Length
from memleak.fit.knobs import Span
from memleak.fit.questions import Answer, largest_fit
from memleak.fit.remedies import Remedies
from memleak.fit.trials import End, Trial
from memleak.model import routine_notes
from memleak.model.remedies import FUSED, RELEASE
from memleak.model.results import FORESEEABLE_STEPS, Finding, Result, Table, decide
from memleak.model.site import Site
from memleak.model.units import format_bytes
from memleak.system.stacks import is_user_file

_STRANDED_SHARE = 0.02  # of the room. Less than this is not worth a change of allocator
_ESTIMATED_AS = {FUSED: "foreach", RELEASE: "early-gradients"}  # by the advice of a breakdown


def result_of(name: str, span: Span | None, found: Answer, remedies: Remedies | None = None) -> Result:
    shown, draft = found.shown, _draft(name, span, found)
    subject = span.at(shown.run.value) if span else "The job"
    if shown.problem:
        return _unanswered(replace(draft, breakdown=None), span, found)
    if remedies:
        draft = _with_remedies(draft, remedies)
    remarks = [*_describe_room(shown), *draft.notes]
    if shown.leaks:
        return decide(
            replace(draft, findings=_leaks(shown), notes=[_describe_leak(subject, shown), *remarks])
        )
    covers = [f"The answer covers {shown.account.covers}."] if shown.is_complete else []
    if not shown.fits:
        lead = f"Nothing in the range fits: even {subject}" if span else subject
        finding = _does_not_fit(
            lead, found, "largest_fit" if span else "needed_bytes", hints=not draft.remedies
        )
        notes = [
            *_describe_cards(found),
            *covers,
            *(f"It may need more for {one}." for one in shown.account.unseen),
        ]
        return decide(replace(draft, findings=[finding], notes=notes + remarks))
    doubt = " ".join(_doubts(span, found))
    if span and found.same_as is None:
        draft = replace(draft, metrics={"largest_fit": shown.run.value} | draft.metrics)
    lead_notes = [] if found.same_as is not None else _describe_fit(span, found, is_sure=not doubt)
    return decide(replace(draft, notes=[*lead_notes[:1], *covers, *lead_notes[1:], *remarks]), doubt=doubt)


def _draft(name: str, span: Span | None, found: Answer) -> Result:
    """Keep what one run measured. Of its verdict only a leak counts here."""
    shown, account = found.shown, found.shown.account
    result, latest = shown.result, {trial.run.value: trial for trial in found.trials}
    metrics = (result.metrics if shown.is_complete else {}) | {"fit_runs": len(latest)}
    metrics |= {"needed_bytes": found.needed} if found.needed else {}
    if account.room:
        headroom = shown.headroom + account.communicator_bytes
        metrics |= {"headroom_bytes": headroom} if headroom or shown.run.card else {}
        metrics |= {"room_bytes": account.room - account.communicator_bytes}
    tables = [_table(span, [latest[value] for value in sorted(latest)])] if span else []
    output = (
        "" if shown.end is End.OUT_OF_MEMORY else result.output
    )  # the allocator's warnings say nothing new
    draft = replace(
        result, name=name, rank=None, metrics=metrics, choices=dict(shown.run.choices), output=output
    )
    draft = replace(draft, tables=[*tables, *result.tables], findings=[], coverage=None, traceback=None)
    notes = [*result.notes, *(one.message for one in result.findings if _is_other_growth(one, shown))]
    draft = replace(draft, series=result.series if shown.leaks else [], notes=notes)
    return replace(draft, gpu=shown.run.card.name) if shown.run.card else draft


def _is_other_growth(finding: Finding, trial: Trial) -> bool:
    return finding.resource == "tensor" and finding.kind in ("growth", "cycle") and finding not in trial.leaks


def _table(span: Span, ordered: Sequence[Trial]) -> Table:
    is_on_card, rows = any(trial.account.room for trial in ordered), list[list[str | int]]()
    edge = min((trial.run.value for trial in ordered if not trial.fits), default=ordered[-1].run.value)
    is_overruled = any(trial.run.length is Length.LONG and not trial.fits for trial in ordered)
    for trial in reversed(ordered):  # a long table is cut at its end, and the edge is near the top
        second = trial.reserved if is_on_card else f"{trial.load:.1%}"
        figures: list[str | int] = ["", ""] if trial.peak is None else [trial.peak, second]
        if not (is_overruled and trial.run.length is Length.SHORT and trial.run.value > edge):
            rows.append([trial.run.value, *figures, trial.end.value])
    columns = [span.name, "peak_bytes", "reserved_bytes" if is_on_card else "of the limit", "run"]
    return Table(f"Peak by {span.name}", columns, rows)


def _with_remedies(draft: Result, remedies: Remedies) -> Result:
    """What was measured takes the place of its estimate."""
    if breakdown := draft.breakdown:
        measured = {_ESTIMATED_AS.get(row.name) for row in remedies.rows}
        advice = [one for one in breakdown.advice if one.kind not in measured]
        draft = replace(draft, breakdown=replace(breakdown, advice=advice))
    return replace(draft, remedies=remedies.rows, plan=remedies.plan, notes=remedies.notes + draft.notes)


def _unanswered(draft: Result, span: Span | None, found: Answer) -> Result:
    last, best = found.shown, largest_fit(found.trials[:-1])
    at = span.at(last.run.value) if span else "the job"
    if last.result.verdict == "skipped":
        return last.result
    if last.end is End.UNMEASURED:
        return decide(draft, doubt=f"Whether {at} fits was not measured. {last.problem}")
    if last.end is End.INTERRUPTED:
        return decide(draft, error=f"The search ended at {at}, because {last.problem}.")
    cause = "and not because the card was full" if "room_bytes" in draft.metrics else "so it has no peak"
    reason = f"{at if span else 'The job'} failed, {cause}. {last.problem}"
    if span and best and best.run.value < last.run.value:
        advice = f"Narrow the range, or give it a step, as in --vary {span.name}=8..512:8."
        note = f"{span.at(best.run.value)} fits, but the largest value was not found. {advice}"
        draft = replace(draft, notes=[note, *draft.notes])
    elif best:
        draft = replace(draft, notes=[f"The first steps of {at} fit.", *draft.notes])
    return decide(replace(draft, traceback=last.result.traceback), error=reason)


def _full_at(trial: Trial, leak: Finding) -> int | None:
    if trial.account.full_at:
        return trial.account.full_at
    is_foreseen = leak.steps_until_full is not None and leak.resource == "tensor" and trial.account.room
    return trial.account.steps + (leak.steps_until_full or 0) if is_foreseen else None


def _leaks(trial: Trial) -> list[Finding]:
    """The job has not started yet, so the steps until the card is full count from its first."""
    return [
        replace(one, steps_until_full=_full_at(trial, one) or one.steps_until_full) for one in trial.leaks
    ]


def _describe_leak(subject: str, trial: Trial) -> str:
    step, event = (
        _full_at(trial, trial.leaks[0]),
        "fills the card" if trial.account.room else "breaks the limit",
    )
    if trial.account.full_at:
        return f"{subject} leaks, and {event} in step {step:,}. Fix the leak, and then run fit again."
    when = f", and would fill the card at about step {step:,}" if step and step < FORESEEABLE_STEPS else ""
    return f"{subject} leaks{when}. Fix the leak, and then run fit again."


def _doubts(span: Span | None, found: Answer) -> list[str]:
    shown, doubts = found.shown, list[str]()
    if span and found.same_as is not None:
        values = f"{span.at(found.same_as)} and {span.at(shown.run.value)} allocate exactly the same"
        cause = "A batch may be capped by a small data set, for example."
        doubts.append(f"{values}, so {span.name} has no effect there, and its limit is unknown. {cause}")
    if unseen := shown.account.unseen:
        advice = "Allow more time with --max-time, or make the job reach that point sooner."
        doubts.append(f"The run did not reach {', or '.join(unseen)}. {advice}")
    if places := shown.account.unknown_shapes:
        cause = (
            f"A value that the emulator had not computed decided what to allocate at {', '.join(places[:3])}"
        )
        doubts.append(f"{cause}, so a real card may need more. --values all computes every value.")
    return doubts


def _describe_fit(span: Span | None, found: Answer, *, is_sure: bool) -> list[str]:
    shown, verb = found.shown, "fits" if is_sure else "fits so far"
    if span is None:
        return [f"The job {verb}" + (f". It needs {format_bytes(found.needed)}." if found.needed else ".")]
    failures = (one for one in reversed(found.trials) if not one.fits)
    if (above := min(failures, key=lambda one: one.run.value, default=None)) is None:
        return [f"The whole range {verb}, up to {span.at(shown.run.value)}. Widen it to find the limit."]
    edge = f"{span.at(shown.run.value)} {verb}, and {span.at(above.run.value)} {_why_not(above, None)}"
    return [edge, *_describe_stranded(above)]


def _does_not_fit(subject: str, found: Answer, metric: str, *, hints: bool) -> Finding:
    trial = found.shown
    message = f"{subject} {_why_not(trial, found.needed)}"
    if trial.broken:
        return replace(trial.broken[0], message=message)
    hint = " ".join(_describe_stranded(trial) if hints else []) or None
    frames = re.findall(r'^  File "(.+)", line (\d+), in (.+)$', trial.result.traceback or "", re.MULTILINE)
    own = [(file, int(line), function) for file, line, function in frames if is_user_file(file)]
    sites = [
        Site(file, line, 0, name, linecache.getline(file, line).strip()) for file, line, name in own[-1:]
    ]
    finding = Finding("limit", message, "tensor", trial.result.device, sites=sites, hint=hint, metric=metric)
    if metric == "needed_bytes" and found.needed and trial.run.card:
        return replace(finding, value=found.needed, limit=trial.run.card.capacity)
    return finding


def _why_not(trial: Trial, needed: int | None) -> str:
    account, card = trial.account, trial.run.card
    if trial.broken:
        return f"is over the limit. {' '.join(finding.message for finding in trial.broken)}"
    step, event = account.full_at or 0, "runs out of memory"
    if step > 1:
        event += " after its last step" if account.is_whole and step > account.steps else f" in step {step:,}"
    if needed and card:
        sizes = [format_bytes(size) for size in (needed, needed - card.capacity, card.capacity)]
        return f"{event}. It needs {sizes[0]}, which is {sizes[1]} more than the card's {sizes[2]}."
    if account.refusal is None:
        return f"{event}."
    requested, allocated = format_bytes(account.refusal.requested), format_bytes(account.refusal.allocated)
    caught = "" if trial.result.traceback else " The program caught the error and continued."
    return f"runs out of memory: it asks for {requested} with {allocated} allocated.{caught}"


def _describe_stranded(trial: Trial) -> list[str]:
    account = trial.account
    stranded = account.refusal.stranded if account.refusal else account.highest - trial.load * account.room
    is_the_cause = trial.end is End.OUT_OF_MEMORY and 0 < trial.load <= 1
    if not (is_the_cause and account.expandable_setting) or stranded < _STRANDED_SHARE * account.room:
        return []
    cure = f"{account.expandable_setting} may allow a larger value."
    return [f"When it ran out, {format_bytes(round(stranded))} was free in pieces too small to use. {cure}"]


def _describe_cards(found: Answer) -> list[str]:
    if card := found.smallest_card:
        return [
            f"The smallest known card that holds it is the {card.name}, with {format_bytes(card.capacity)}."
        ]
    return ["No known card holds it."] if found.needed else []


def _describe_room(trial: Trial) -> list[str]:
    account, card = trial.account, trial.run.card
    if card is None or not account.room:
        return [routine_notes.ROOM.format(format_bytes(account.room))] if account.room else []
    nccl = (
        f", and {format_bytes(size)} for NCCL's communicators" if (size := account.communicator_bytes) else ""
    )
    return [routine_notes.HEADROOM.format(format_bytes(trial.headroom), format_bytes(card.capacity), nccl)]
