"""Points at the rank that differs from the others."""

import dataclasses
import re
from collections.abc import Sequence
from statistics import median_low

from memleak.model.results import Result
from memleak.model.units import format_bytes

_PEAK_RATIO, _PEAK_BYTES = 1.25, 1024**2


def _problems(result: Result) -> set[tuple[str, str | None]]:
    # Only rank 0 inspects the checkpoints, so those set no rank apart.
    return {(f.kind, f.metric or f.resource) for f in result.findings if f.resource != "checkpoint"}


def blame(ranks: Sequence[Result], culprits: Sequence[int], *, is_hang: bool) -> list[Result]:
    """Name the ranks at fault. The errors of the others only follow from theirs."""
    names = " and ".join(f"rank {culprit}" for culprit in culprits)

    def blamed(result: Result) -> Result:
        if not culprits or result.verdict in ("pass", "fail") or result.bad_input:
            return result
        if result.rank in culprits:
            reason = re.sub(r"^The (workload|script)", f"Rank {result.rank}", result.reason or "")
            return dataclasses.replace(result, reason=reason)
        reason = f"It could not finish, because {names} {'hung' if is_hang else 'failed'}."
        return dataclasses.replace(result, verdict="error", reason=reason, traceback=None)

    return [blamed(result) for result in ranks]


def note_differences(ranks: Sequence[Result]) -> list[Result]:
    judged = [result for result in ranks if result.verdict in ("pass", "fail")]
    if len(judged) < 2:
        return list(ranks)
    usual_peak = median_low(result.metrics.get("peak_bytes", 0) for result in judged)

    def noted(result: Result) -> Result:
        spared = [str(other.rank) for other in judged if _problems(result) - _problems(other)]
        peak = result.metrics.get("peak_bytes", 0)
        if spared:
            others = f"rank {spared[0]} does" if len(spared) == 1 else f"ranks {', '.join(spared)} do"
            note = f"Rank {result.rank} differs: {others} not show this."
        elif peak > _PEAK_RATIO * usual_peak and peak - usual_peak > _PEAK_BYTES:
            note = (
                f"Rank {result.rank} differs: it peaks at {format_bytes(peak)}, "
                f"others at {format_bytes(usual_peak)}."
            )
        else:
            return result
        return dataclasses.replace(result, notes=[note, *result.notes])

    return [noted(result) for result in ranks]
