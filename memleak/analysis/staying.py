"""Memory that does not grow and does not go: caches that have filled, and what a dropped workload left."""

from collections.abc import Container
from dataclasses import replace

from memleak.capture.file import Recording
from memleak.model.results import RETAINED, Finding, Holder, Result
from memleak.model.units import format_bytes

_NOTABLE_BYTES = 1024**2
_HINT = "Drop or clear the name that holds it. A cache on a method keeps `self`, and with it the whole model."
_NO_BOUND = "has no bound, so more distinct keys would make it grow on"


def _describe(holders: list[Holder], most: int) -> list[str]:
    return [f"{holder.path}: {format_bytes(holder.bytes)}" for holder in holders[:most]]


def with_holders(finding: Finding, holders: list[Holder]) -> Finding:
    """Return a finding about retained bytes with its retainers, and any other as it is."""
    if finding.metric != RETAINED or not holders:
        return finding
    return replace(finding, resource="tensor", retainers=_describe(holders, 10), hint=_HINT)


def add_what_stays(draft: Result, recording: Recording, suspected: Container[str]) -> None:
    """Add the notes, and the holders of a broken limit. `suspected` has the keys of what may still grow."""
    status, size = recording.status, draft.metrics.get(RETAINED, 0)
    draft.findings[:] = [with_holders(finding, status.holders) for finding in draft.findings]
    if any(finding.kind == "growth" or finding.metric == RETAINED for finding in draft.findings):
        return
    if size > _NOTABLE_BYTES and status.holders:
        holders = "; ".join(_describe(status.holders, 3))
        draft.notes.append(
            f"{format_bytes(size)} of tensors stayed when the workload was dropped. {holders}."
        )
    draft.notes.extend(f"The cache {path} {_NO_BOUND}." for path in status.caches[:3])
    for series in (one for one in recording.series if one.name == "tensor" and not status.caches):
        evidence = status.evidence.get(key := f"tensor {series.device}")
        gain = min(series.values[len(series.values) // 2 :]) - series.values[0]
        stayed = sum(site.bytes for site in evidence.sites) if evidence else 0
        if evidence and evidence.is_named and key not in suspected and 0 < stayed <= 2 * gain:
            site, holder = evidence.sites[0], evidence.retainers[0]
            place = f"at {site.file}:{site.line}, in {holder}"
            cache = f" That table {_NO_BOUND}." if evidence.is_cache else ""
            if cache or (not evidence.bound and gain > _NOTABLE_BYTES):
                draft.notes.append(f"Tensors on {series.device} grew {place}, and then stopped.{cache}")
