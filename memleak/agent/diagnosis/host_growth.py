"""Diagnoses growth that lies in no tensor: heaps, shared memory, GPU pools, descriptors and threads."""

import re
import tracemalloc
from collections import Counter
from collections.abc import Callable

import torch

from memleak.agent.diagnosis.copied_pages import copying_lines
from memleak.agent.diagnosis.hints import CREATE_GRAPH, DETACH
from memleak.agent.diagnosis.investigation import PHASE_SECONDS, Collect, Gains, Investigation, take_steps
from memleak.agent.diagnosis.lines import changes_by_line
from memleak.agent.diagnosis.sites import blame
from memleak.agent.diagnosis.walk import Walk, find_roots
from memleak.agent.diagnosis.weights import BUFFERS, add_growing_holders, weigh
from memleak.agent.probes.tensors import is_node_type
from memleak.analysis.growth import Suspect
from memleak.capture.kinds import NATIVE, Method
from memleak.capture.records import Evidence
from memleak.model.places import Places
from memleak.system.stacks import Stack, is_own_work

_TRACEMALLOC_FRAMES = 24
_SHORT_RUN = 64  # steps. So early, the workload may be about to end
_FORMATTED_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')
_HINTS = {
    "buffer": "Nothing empties this buffer. Truncate it, or write to a file.",
    "python": "No variable holds more than before, so the interpreter or an extension keeps these objects.",
    "native": "No Python object accounts for this, so C or C++ code allocates without freeing.",
}
_NOT_PYTHON = "C or C++ code: no Python variable holds it"


def investigate_host(
    suspect: Suspect,
    read: Callable[[], int],
    places: Places,
    workload: object,
    collect: Collect,
    seconds: float,
    step: int,
) -> Investigation:
    """`read` returns the counter that grows. No tracing that slows the steps lasts longer than `seconds`."""
    is_heap = suspect.kind.is_heap
    is_counted = suspect.kind.unit == "count"
    fewest = 8 if step < _SHORT_RUN else 16
    wanted = int(min(128, max(fewest, 3 / suspect.trend.per_step if is_counted else 2 * suspect.trend.gap)))
    if suspect.kind.method is Method.COPIES:  # a search for holders would copy every page that it read
        steps, gained = yield from copying_lines(read, suspect.trend.per_step)
        return with_sites(Evidence(), suspect, places, steps, gained)
    evidence, steps, gained = Evidence(), 0, Counter[Stack]()
    # The libraries' globals take seconds to weigh, so they wait until the nearer names have failed.
    for into_libraries in (False, True):
        before, weighed = weigh(workload, into_libraries), 0
        if not into_libraries:
            tracing = (
                _python_allocations(wanted, collect, seconds)
                if is_heap
                else changes_by_line(wanted, read, PHASE_SECONDS)
            )
            steps, gained = yield from tracing
            weighed = steps + 2 * is_heap
        weighed += yield from take_steps(wanted - weighed)
        collect()
        least = 0.05 * suspect.trend.per_step * weighed if is_heap else 0
        holding = add_growing_holders(evidence, before, workload, max(least, 16 * weighed))
        if holding.paths:
            break
        if not (yield):
            if is_heap and steps < wanted and not into_libraries:
                return Evidence()  # its names went with its end, and what ran last may be no part of a step
            break
    through_graph = any(is_node_type(type(thing)) for path in holding.paths[:1] for thing in path.things)
    is_buffer = bool(holding.paths) and type(holding.paths[0].things[-1]) in BUFFERS
    if holding.paths or into_libraries:
        evidence.holders.is_plain = holding.is_plain
    holding.paths.clear()  # they would keep the objects on them alive

    if not is_heap:
        evidence.holders.hint = suspect.kind.hint
    elif holding.nodes > 0 and through_graph:
        evidence.resource, evidence.holders.hint = (
            "graph",
            evidence.holders.hint if evidence.holders.hint == CREATE_GRAPH else DETACH,
        )
        count = min(wanted, 4 + 16 * weighed // holding.nodes)
        steps, gained = yield from _graph_lines(count, workload, suspect.trend.per_step, seconds)
    elif is_buffer:  # its line shows only if it happened to be enlarged in these steps
        evidence.resource, evidence.holders.hint = "python", _HINTS["buffer"]
        gained = Counter({stack: size for stack, size in gained.items() if size >= 10 * least})
    elif _is_python(
        suspect, gained.total() / max(1, steps), holding.size / max(1, weighed) if holding.is_plain else None
    ):
        evidence.resource, evidence.holders.hint = "python", evidence.holders.hint or _HINTS["python"]
    else:
        evidence.resource, evidence.holders.hint = "native", _HINTS["native"]
        if evidence.holders.is_plain or not evidence.holders.retainers:
            evidence.holders.retainers, evidence.holders.bound = [_NOT_PYTHON], None
        steps, gained = yield from changes_by_line(wanted, read, seconds)
        gained = _without_temporaries(gained)
    return with_sites(evidence, suspect, places, steps, gained)


def with_sites(
    evidence: Evidence, suspect: Suspect, places: Places, steps: int, gained: Counter[Stack]
) -> Evidence:
    sizes = places.group(gained)
    largest = max(sizes.values(), default=0)
    # Lines that only take turns holding the newest temporary gain a little by chance.
    least = min(0.02 * largest, suspect.kind.limit.per_step * steps)
    blame(places, evidence, {place: size for place, size in sizes.items() if size > max(0, least)}, steps)
    evidence.lines.per_step = max(0, sum(sizes.values()) / max(1, steps) - evidence.lines.ignored_per_step)
    return evidence


def _without_temporaries(changes: Counter[Stack]) -> Counter[Stack]:
    """What one line takes and another gives back cancels out. Keep a line that explains the rest."""
    net = changes.total()
    line = min(changes, key=lambda line: abs(changes[line] - net), default=None)
    return Counter({line: changes[line]}) if line and abs(changes[line] - net) < 0.2 * net else changes


def _is_python(suspect: Suspect, traced_per_step: float, plain_per_step: float | None) -> bool:
    """Python objects often own native ones, so a modest share makes them the cause. Plain data owns none."""
    known = max(traced_per_step, suspect.python_per_step)
    if plain_per_step is None:
        return known >= 0.1 * suspect.trend.per_step
    return suspect.trend.per_step <= 1.5 * max(known, plain_per_step) + NATIVE.limit.per_step


def _python_allocations(count: int, collect: Collect, seconds: float) -> Gains:
    def live() -> Counter[Stack]:
        collect()
        sizes: Counter[Stack] = Counter()
        for statistic in tracemalloc.take_snapshot().statistics("traceback"):
            stack = tuple((frame.filename, frame.lineno, "") for frame in reversed(statistic.traceback))
            if not is_own_work(stack):
                sizes[stack] += statistic.size
        return sizes

    was_tracing = tracemalloc.is_tracing()
    if not was_tracing:
        tracemalloc.start(_TRACEMALLOC_FRAMES)
    try:
        yield from take_steps(2, seconds / 2)  # until what is replaced on every step is traced
        before = live()
        steps = yield from take_steps(count, seconds)
        gained = live()
    finally:
        if not was_tracing:
            tracemalloc.stop()
    gained.subtract(before)
    return steps, gained


def _graph_lines(count: int, workload: object, per_step: float, seconds: float) -> Gains:
    """Anomaly mode notes on each new node where it was made. The bytes are shared out by node."""
    was_enabled, checked_nan = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
    torch.set_anomaly_enabled(True, check_nan=was_enabled and checked_nan)
    try:
        steps = yield from take_steps(count, seconds)
    finally:
        torch.set_anomaly_enabled(was_enabled, check_nan=checked_nan)
    nodes: Counter[Stack] = Counter()
    walk = Walk()
    for roots, into_libraries in zip(find_roots(workload), (False, True), strict=True):
        for visit, _ in () if nodes else walk.spread(roots, into_libraries=into_libraries):
            if is_node_type(type(visit.thing)):
                lines = visit.thing.metadata.pop("traceback_", ())
                frames = filter(None, map(_FORMATTED_FRAME.search, reversed(lines)))
                if stack := tuple((frame[1], int(frame[2]), frame[3]) for frame in frames):
                    nodes[stack] += 1
    total, grown = nodes.total(), per_step * steps
    return steps, Counter({stack: round(grown * number / total) for stack, number in nodes.items()})
