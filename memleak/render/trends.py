"""Which series a finding is about, and its shape in a few characters."""

from bisect import bisect_left
from itertools import pairwise

from memleak.model.results import Finding, Result, Series

BARS = "▁▂▃▄▅▆▇█"
ASCII_BARS = "_.-~=+*#"
_WIDTH = 8
# A series that is not at fault is drawn against this much of its level, or noise would fill the scale.
_CALM_SHARE = 0.1
_SERIES_OF_KIND = {"cycle": "collected", "fragmentation": "reserved"}


def series_at_fault(result: Result, finding: Finding) -> Series | None:
    """Return the series that shows the finding, if it is one that builds up over steps."""
    if finding.kind not in ("growth", *_SERIES_OF_KIND):
        return None
    name = _SERIES_OF_KIND.get(finding.kind, "native" if finding.resource == "graph" else finding.resource)
    own = (one for one in result.series if (one.process, one.phase) == (finding.process, finding.phase))
    # Python's large objects lie in the native heap.
    named = [series for series in own if series.name in (name, "native" if name == "python" else name)]
    named.sort(key=lambda series: min(series.values, default=0) - max(series.values, default=0))
    return next((series for series in named if series.device == finding.device), named[0] if named else None)


def faulty_series(result: Result) -> list[Series]:
    return [series for finding in result.findings if (series := series_at_fault(result, finding))]


def sparkline(series: Series | None, bars: str, *, least_share: float = 0) -> str:
    """Draw the floor of the series after warm-up, since the floor is what growth is judged on.

    The full height stands for at least `least_share` of its level.
    """
    samples = (
        [pair for pair in zip(series.steps, series.values, strict=False) if pair[0] > 0] if series else []
    )
    if len(samples) < 2:
        return ""
    steps, values = zip(*samples, strict=True)
    # Costly counters are sampled ever more seldom, so a cell has an equal share of the steps.
    edges = (steps[0] + (steps[-1] + 1 - steps[0]) * cell // _WIDTH for cell in range(_WIDTH))
    starts = [bisect_left(steps, edge) for edge in edges]
    floors = [min(values[start:]) for start in starts]
    if not least_share and floors[-1] <= floors[0]:  # growth that was freed before the end
        floors = [min(values[start : max(end, start + 1)]) for start, end in pairwise([*starts, len(values)])]
    low = min(floors)
    span = max(max(floors) - low, max(floors) * least_share, 1)
    return "".join(bars[round((floor - low) / span * (len(bars) - 1))] for floor in floors)


def result_sparkline(result: Result, bars: str) -> str:
    """Draw the first series at fault, or else the judged device's tensor bytes."""
    if at_fault := faulty_series(result):
        return sparkline(at_fault[0], bars)
    least_share = 1 if result.verdict == "pass" else _CALM_SHARE
    return sparkline(result.series[0] if result.series else None, bars, least_share=least_share)
