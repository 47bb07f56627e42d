"""Points at the rank that differs from the others."""

import dataclasses
from collections.abc import Sequence
from statistics import median_low

from memleak.results import Result
from memleak.units import format_bytes

_PEAK_RATIO, _PEAK_BYTES = 1.25, 1024**2


def _problems(result: Result) -> set[tuple[str, str | None]]:
    # Only rank 0 inspects the checkpoints, so those set no rank apart.
    return {(f.kind, f.metric or f.resource) for f in result.findings if f.resource != "checkpoint"}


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
            note = f"Rank {result.rank} differs: it peaks at {format_bytes(peak)}, others at {format_bytes(usual_peak)}."
        else:
            return result
        return dataclasses.replace(result, notes=[note, *result.notes])

    return [noted(result) for result in ranks]
