"""Judges what a run of calls has gathered, even though it may have been freed again."""

from collections.abc import Sequence

from memleak.analysis.cases import whereabouts
from memleak.capture.file import Recording
from memleak.capture.records import Pile, Stop
from memleak.model.results import Finding
from memleak.model.site import share_a_line
from memleak.model.units import format_bytes, format_exact_bytes

_NOTABLE_SHARE = 0.1  # of the peak
_HINT = "No backward pass needs these graphs. Make the calls under torch.no_grad(), or keep tensor.detach()."


def judge_piles(recording: Recording, known: Sequence[Finding]) -> tuple[list[Finding], list[str]]:
    """Return findings and notes, other than for the lines that `known` findings have."""
    status, settings = recording.status, recording.plan.settings
    findings, notes = list[Finding](), list[str]()
    for pile in status.diagnoses.piles:
        lines = pile.evidence.lines
        if not lines.sites or any(share_a_line(one.sites, lines.sites) for one in (*known, *findings)):
            continue
        per_step, unit = pile.size // max(1, pile.calls), "call" if pile.place else "step"
        extent = f"{format_exact_bytes(per_step)} per {unit}"
        total = f"{format_bytes(pile.size)} in {pile.calls:,} {unit}s"
        # Until it is freed or the job has ended, the backward pass may yet come.
        is_unused = pile.awaits_backward and (pile.is_freed or status.stop is Stop.ENDED)
        if is_unused and per_step > settings.tolerate.get("graph", 0):
            graphs = f"Autograd graphs on {pile.device} accumulate by {extent}"
            graphs += f", and never get a backward pass: {total}."
            findings.append(_finding(pile, per_step, f"In {pile.place}: {graphs}" if pile.place else graphs))
        elif (
            pile.place
            and pile.has_set_peak
            and pile.size >= _NOTABLE_SHARE * recording.metrics.get("peak_bytes", 0)
        ):
            gathers = f"gathers {extent}{whereabouts(pile.evidence)}: {total}"
            notes.append(f"The peak is set by {pile.place}, which {gathers}. A larger data set takes more.")
    return findings, notes


def _finding(pile: Pile, per_step: int, message: str) -> Finding:
    lines, retainers = (
        pile.evidence.lines,
        pile.evidence.holders.retainers[:1],
    )  # the rest hold the latest call's graph
    return Finding(
        "growth",
        message,
        "graph",
        pile.device,
        per_step,
        lines.sites,
        retainers,
        _HINT,
        phase=pile.place,
        sites_steps=lines.traced_steps,
    )
