"""Turns the runs on one card into its result."""

import linecache
import re
from collections.abc import Sequence
from dataclasses import replace

from memleak.fit.span import Span
from memleak.fit.trials import End, Trial
from memleak.model.cards import Card
from memleak.model.results import Finding, Result, Table, decide
from memleak.model.site import Site
from memleak.model.units import format_bytes
from memleak.system.stacks import is_user_file

_STRANDED_SHARE = 0.02  # of the room. Less than this is not worth a change of allocator


def answer_of(name: str, span: Span, trials: Sequence[Trial], card: Card | None, headroom: int) -> Result:
    """`trials` are in the order in which they ran. `card` is the emulated one, at its full capacity."""
    last, ordered = trials[-1], sorted(trials, key=lambda trial: trial.value)
    best = next((trial for trial in reversed(ordered) if trial.end is End.FITS), None)
    above = next((trial for trial in ordered if trial.end in (End.OUT_OF_MEMORY, End.OVER_LIMIT)), None)
    draft = _draft(name, last if last.problem else best or last, trials)
    room = next((trial.card.room for trial in trials if trial.card), None)
    sizes = {"headroom_bytes": headroom} if room and (card or headroom) else {}
    sizes |= {"room_bytes": room} if room else {}
    draft = replace(draft, metrics=draft.metrics | sizes, tables=[_table(span, ordered), *draft.tables])
    remarks = _describe_room(room, card, headroom) if room else []
    if last.problem:
        return _unanswered(replace(draft, breakdown=None), span, last, best)
    if best is None:
        return decide(replace(draft, findings=[_nothing_fits(span, last)], notes=remarks + draft.notes))
    if above:
        lead = [f"{span.at(best.value)} fits, and {span.at(above.value)} {_why_not(above)}"]
        lead += _describe_stranded(above)
    else:
        lead = [f"The whole range fits, up to {span.at(best.value)}. Widen it to find the edge."]
    if len(trials) > 1 and not above and len({trial.peak for trial in trials}) == 1:
        lead.append(f"The peak was the same for every value, so {span.name} may have no effect.")
    notes = [lead[0], *_describe_growth(best.result), *lead[1:], *remarks, *draft.notes]
    return decide(replace(draft, metrics={"largest_fit": best.value} | draft.metrics, notes=notes))


def _draft(name: str, shown: Trial, trials: Sequence[Trial]) -> Result:
    """Keep what one run measured. It was too short to judge growth, so what was said of that goes."""
    result = shown.result
    metrics = ({} if shown.peak is None else result.metrics) | {"fit_runs": len(trials)}
    output = (
        "" if shown.end is End.OUT_OF_MEMORY else result.output
    )  # the allocator's warnings say nothing new
    set_aside = next(filter(None, (trial.result.set_aside for trial in trials)), None)
    draft = replace(result, name=name, rank=None, metrics=metrics)
    return replace(
        draft, findings=[], series=[], coverage=None, traceback=None, output=output, set_aside=set_aside
    )


def _table(span: Span, ordered: Sequence[Trial]) -> Table:
    is_on_card, rows = any(trial.card for trial in ordered), list[list[str | int]]()
    for trial in reversed(ordered):  # a long table is cut at its end, and the edge is near the top
        second = trial.reserved if is_on_card else f"{trial.load:.1%}"
        figures: list[str | int] = ["", ""] if trial.peak is None else [trial.peak, second]
        rows.append([trial.value, *figures, trial.end.value])
    columns = [span.name, "peak_bytes", "reserved_bytes" if is_on_card else "of the limit", "run"]
    return Table(f"Peak by {span.name}", columns, rows)


def _unanswered(draft: Result, span: Span, last: Trial, best: Trial | None) -> Result:
    at = span.at(last.value)
    if last.result.verdict == "skipped":
        return last.result
    if last.end is End.UNMEASURED:
        return decide(draft, doubt=f"Whether {at} fits was not measured. {last.problem}")
    if last.end is End.INTERRUPTED:
        return decide(draft, error=f"The search ended at {at}, because {last.problem}.")
    cause = "and not because the card was full" if "room_bytes" in draft.metrics else "so it has no peak"
    reason = f"{at} failed, {cause}. {last.problem}"
    if best:
        advice = f"Narrow the range, or give it a step, as in --vary {span.name}=8..512:8."
        note = f"{span.at(best.value)} fits, but the edge was not found. {advice}"
        draft = replace(draft, notes=[note, *draft.notes])
    return decide(replace(draft, traceback=last.result.traceback), error=reason)


def _nothing_fits(span: Span, smallest: Trial) -> Finding:
    message = f"Nothing in the range fits: even {span.at(smallest.value)} {_why_not(smallest)}"
    if smallest.broken:
        return replace(smallest.broken[0], message=message)
    hint = " ".join(_describe_stranded(smallest)) or None
    frames = re.findall(
        r'^  File "(.+)", line (\d+), in (.+)$', smallest.result.traceback or "", re.MULTILINE
    )
    own = [(file, int(line), function) for file, line, function in frames if is_user_file(file)]
    sites = [
        Site(file, line, 0, name, linecache.getline(file, line).strip()) for file, line, name in own[-1:]
    ]
    device = smallest.result.device
    return Finding("limit", message, "tensor", device, sites=sites, hint=hint, metric="largest_fit")


def _why_not(trial: Trial) -> str:
    if trial.broken:
        return f"is over the limit. {' '.join(finding.message for finding in trial.broken)}"
    if trial.card is None:
        return "runs out of memory."
    requested, allocated = format_bytes(trial.card.requested), format_bytes(trial.card.allocated)
    caught = "" if trial.result.traceback else " The program caught the error and went on."
    return f"runs out of memory: it asks for {requested} with {allocated} allocated.{caught}"


def _describe_stranded(trial: Trial) -> list[str]:
    card = trial.card
    if not card or trial.load > 1 or card.stranded < _STRANDED_SHARE * card.room:
        return []
    cure = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True may let more fit."
    return [f"At that moment {format_bytes(card.stranded)} lay in pieces too small to use. {cure}"]


def _describe_room(room: int, card: Card | None, headroom: int) -> list[str]:
    if card is None:
        return [f"The allocator had {format_bytes(room)} of the card to itself."]
    share = f"{format_bytes(headroom)} of the card's {format_bytes(card.capacity)}"
    return [f"{share} was left for the CUDA context and libraries. --headroom changes that."]


def _describe_growth(result: Result) -> list[str]:
    """A few steps are no verdict on a leak, but the answer holds for no more than those if there is one."""
    series = result.series[:1]
    sizes = [size for one in series for step, size in zip(one.steps, one.values, strict=True) if step >= 0]
    if len(sizes) < 3 or sizes != sorted(set(sizes)):
        return []
    steps = len(sizes) - 1
    growth = f"tensor memory rose on each, by about {format_bytes((sizes[-1] - sizes[0]) / steps)}"
    advice = "A longer run may not fit, so look for a leak with `memleak watch` or `run` first."
    return [f"That holds only for the {steps} steps that were measured: {growth}. {advice}"]
