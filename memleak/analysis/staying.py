"""Memory that does not grow and does not go: filled caches, idle tensors, and what a workload left."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from memleak.analysis.growth import evidence_key
from memleak.capture import kinds
from memleak.capture.file import Recording
from memleak.model.results import RETAINED, Finding, Holder
from memleak.model.units import format_bytes

_NOTABLE_BYTES = 1024**2
_HINT = "Delete or clear the variable that holds it. A cache on a method holds `self`, and so the model."
_NO_BOUND = "has no bound, so it would keep growing with more distinct keys"


def _describe(holders: list[Holder], most: int) -> list[str]:
    return [f"{holder.path}: {format_bytes(holder.bytes)}" for holder in holders[:most]]


def with_holders(finding: Finding, holders: list[Holder]) -> Finding:
    """Return a finding about retained bytes with its retainers, and any other as it is."""
    if finding.metric != RETAINED or not holders:
        return finding
    return replace(finding, resource="tensor", retainers=_describe(holders, 10), hint=_HINT)


def notes_on_what_stays(
    recording: Recording, findings: Sequence[Finding], suspected: Container[str]
) -> Iterator[str]:
    """`suspected` has the keys of what may still grow."""
    status, size = recording.status, recording.metrics.get(RETAINED, 0)
    if idle := status.diagnoses.idle:
        share = (
            f"{format_bytes(sum(one.bytes for one in idle.holders))} of the {format_bytes(idle.live_bytes)}"
        )
        steps, holders = f"{idle.first_step:,} to {idle.last_step:,}", "; ".join(_describe(idle.holders, 3))
        yield f"{share} of tensors on {idle.device} were unused in steps {steps}. {holders}."
    if any(finding.kind == "growth" or finding.metric == RETAINED for finding in findings):
        return
    if size > _NOTABLE_BYTES and status.remains.holders:
        holders = "; ".join(_describe(status.remains.holders, 3))
        yield f"{format_bytes(size)} of tensors remained after the workload ended. {holders}."
    yield from (f"The cache {path} {_NO_BOUND}." for path in status.remains.caches[:3])
    for series in () if status.remains.caches else recording.series_of(kinds.TENSOR):
        evidence = status.diagnoses.evidence.get(key := evidence_key(kinds.TENSOR, series.device))
        gain = min(series.values[len(series.values) // 2 :]) - series.values[0]
        stayed = sum(site.bytes for site in evidence.lines.sites) if evidence else 0
        if evidence and evidence.holders.is_named and key not in suspected and 0 < stayed <= 2 * gain:
            site, holder = evidence.lines.sites[0], evidence.holders.retainers[0]
            place = f"at {site.file}:{site.line}, in {holder}"
            cache = f" That table {_NO_BOUND}." if evidence.holders.is_cache else ""
            if cache or (not evidence.holders.bound and gain > _NOTABLE_BYTES):
                yield f"Tensors on {series.device} grew {place}, and then stopped.{cache}"
