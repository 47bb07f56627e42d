"""Diagnoses growth of resident memory by the buffers that take it only as they are written."""

from collections import Counter
from collections.abc import Callable

from memleak.agent.diagnosis.buffers import Extent, extents_of, resident_bytes
from memleak.agent.diagnosis.host_growth import with_sites
from memleak.agent.diagnosis.investigation import PHASE_SECONDS, Investigation
from memleak.agent.diagnosis.lines import changes_by_line
from memleak.agent.diagnosis.paths import PathWriter
from memleak.agent.diagnosis.walk import Visit, Walk, find_roots
from memleak.analysis.growth import Suspect
from memleak.capture.kinds import MIB
from memleak.capture.records import Buffer, Evidence, Holders
from memleak.model.places import Places

_LEAST_BYTES = 16 * 1024  # of a buffer, for its pages to be its own
_ENOUGH_BYTES = 6 * MIB  # of growth: three huge pages
_FEWEST_STEPS, _MOST_STEPS = 8, 256
_EXPLAINED_SHARE = 0.5  # of what resident memory gained meanwhile
_HINT = "An empty or zeroed buffer takes memory only as it is written. Make it smaller, or keep it in a file."


def _buffers(workload: object) -> dict[Extent, Visit]:
    walk, found = Walk(share=0.5), dict[Extent, Visit]()
    for roots in find_roots(workload):
        for visit, _ in walk.spread(roots, into_libraries=False):
            for extent in extents_of(visit.thing):
                if extent.size >= _LEAST_BYTES:
                    found.setdefault(extent, visit)
    return found


def investigate_resident(
    suspect: Suspect, read: Callable[[], int], places: Places, workload: object, otherwise: Investigation
) -> Investigation:
    """If no buffer accounts for the growth, the investigation goes on as `otherwise`."""
    before = {extent: resident_bytes(extent) for extent in _buffers(workload)}
    wanted = min(_MOST_STEPS, max(_FEWEST_STEPS, int(_ENOUGH_BYTES / suspect.trend.per_step)))
    steps, gained = yield from changes_by_line(wanted, read, PHASE_SECONDS)
    holders = _filling(before, workload, gained.total())
    return (
        with_sites(Evidence(holders=holders), suspect, places, steps, gained)
        if holders
        else (yield from otherwise)
    )


def _filling(before: dict[Extent, int], workload: object, growth: int) -> Holders | None:
    buffers = _buffers(workload)
    resident = {extent: resident_bytes(extent) for extent in buffers if extent in before}
    gains = Counter(resident) - Counter(before)
    if not gains or gains.total() < _EXPLAINED_SHARE * growth:
        return None
    paths = (PathWriter().write_from_root(buffers[extent]).text for extent, _ in gains.most_common(3))
    buffer = Buffer(sum(extent.size for extent in gains), sum(resident[extent] for extent in gains))
    return Holders(list(dict.fromkeys(paths)), is_named=True, hint=_HINT, buffer=buffer)
