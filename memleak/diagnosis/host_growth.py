"""Diagnoses growth of the heaps, shared memory, descriptors, threads and processes."""

import re
import sys
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Generator
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch

from memleak.analysis.growth import HEAPS, Suspect
from memleak.devices.tensors import is_node_type
from memleak.diagnosis.hints import DETACH
from memleak.diagnosis.investigation import PHASE_SECONDS, Collect, Investigation, take_steps
from memleak.diagnosis.sites import Places
from memleak.diagnosis.walk import Walk, find_roots
from memleak.diagnosis.weights import BUFFERS, add_growing_holders, weigh
from memleak.model.results import COUNTED_RESOURCES
from memleak.model.stacks import Stack, is_harness_file, is_user_file, stack_of
from memleak.recording.records import Evidence

_TRACEMALLOC_FRAMES = 40
_FORMATTED_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')
_HINTS = {
    "buffer": "Nothing empties this buffer. Truncate it, or write to a file.",
    "native": "No Python object accounts for this, so C or C++ code allocates without freeing.",
    "shared": "Release each shared tensor or segment when done with it, or clone() what has to stay.",
    "fd": "Close what is opened here. A tensor from a DataLoader worker holds a descriptor too: clone() it.",
    "thread": "Signal the thread to stop and join it, or start it once and reuse it.",
    "process": "End and join the process. A DataLoader's workers live as long as its iterator.",
}
_NOT_PYTHON = "C or C++ alone: no Python name holds more than before"
_Gains = Generator[None, bool, tuple[int, Counter[Stack]]]  # the steps taken, and what each stack gained


def investigate_host(
    suspect: Suspect, read: Callable[[], int], places: Places, workload: object, collect: Collect
) -> Investigation:
    """`read` returns the counter that grows."""
    is_heap = suspect.name in HEAPS
    is_counted = suspect.rule.resource in COUNTED_RESOURCES
    wanted = int(min(128, max(16, 3 / suspect.trend.per_step if is_counted else 2 * suspect.trend.gap)))
    if suspect.name == "copied":  # a search for holders would copy every page that it read
        steps, gained = yield from _changes_by_line(2, read)
        least = 0.25 * suspect.trend.per_step * steps  # the diagnosis itself copies some pages
        gained = Counter({line: size for line, size in gained.items() if size > least})
        return _with_sites(Evidence(), suspect, places, steps, gained)
    evidence, before = Evidence(), weigh(workload)
    tracing = _python_allocations(wanted, collect) if is_heap else _changes_by_line(wanted, read)
    steps, gained = yield from tracing
    collect()
    least = 0.05 * suspect.trend.per_step * steps if is_heap else 0
    nodes, paths = add_growing_holders(evidence, before, workload, max(least, 16 * steps))
    through_graph = any(is_node_type(type(thing)) for path in paths[:1] for thing in path.things)
    is_buffer = bool(paths) and type(paths[0].things[-1]) in BUFFERS
    del paths  # they would keep the objects on them alive

    if not is_heap:
        evidence.hint = _HINTS[suspect.name]
    elif nodes > 0 and through_graph:
        evidence.resource, evidence.hint = "graph", DETACH
        count = min(wanted, 4 + 16 * steps // nodes)
        steps, gained = yield from _graph_lines(count, workload, suspect.trend.per_step)
    elif is_buffer:  # its line shows only if it happened to be enlarged in these steps
        evidence.resource, evidence.hint = "python", _HINTS["buffer"]
        gained = Counter({stack: size for stack, size in gained.items() if size >= 10 * least})
    elif _is_python(suspect, sum(gained.values()) / max(1, steps)):
        evidence.resource = "python"
    else:
        evidence.resource, evidence.hint = "native", _HINTS["native"]
        evidence.retainers = evidence.retainers or [_NOT_PYTHON]
        steps, gained = yield from _changes_by_line(wanted, read)
        gained = _without_temporaries(gained)
    return _with_sites(evidence, suspect, places, steps, gained)


def _with_sites(
    evidence: Evidence, suspect: Suspect, places: Places, steps: int, gained: Counter[Stack]
) -> Evidence:
    sizes = places.group(gained)
    largest = max(sizes.values(), default=0)
    # Lines that only take turns holding the newest temporary gain a little by chance.
    least = min(0.02 * largest, suspect.rule.allowance * steps)
    places.blame(evidence, {place: size for place, size in sizes.items() if size > max(0, least)}, steps)
    evidence.per_step = max(0, sum(sizes.values()) / max(1, steps) - evidence.ignored_per_step)
    return evidence


def _without_temporaries(changes: Counter[Stack]) -> Counter[Stack]:
    """What one line takes and another gives back cancels out. Keep a line that explains the rest."""
    net = changes.total()
    line = min(changes, key=lambda line: abs(changes[line] - net), default=None)
    return Counter({line: changes[line]}) if line and abs(changes[line] - net) < 0.2 * net else changes


def _is_python(suspect: Suspect, traced_per_step: float) -> bool:
    """Python objects often own native ones, so a modest share makes Python the cause."""
    return max(traced_per_step, suspect.python_per_step) >= 0.1 * suspect.trend.per_step


def _python_allocations(count: int, collect: Collect) -> _Gains:
    def live() -> Counter[Stack]:
        collect()
        sizes: Counter[Stack] = Counter()
        for statistic in tracemalloc.take_snapshot().statistics("traceback"):
            stack = tuple((frame.filename, frame.lineno, "") for frame in reversed(statistic.traceback))
            if not is_harness_file(stack[0][0]) and all(file != __file__ for file, _, _ in stack):
                sizes[stack] += statistic.size
        return sizes

    was_tracing = tracemalloc.is_tracing()
    if not was_tracing:
        tracemalloc.start(_TRACEMALLOC_FRAMES)
    try:
        yield from take_steps(2)  # until what is replaced on every step is traced
        before = live()
        steps = yield from take_steps(count)
        gained = live()
    finally:
        if not was_tracing:
            tracemalloc.stop()
    gained.subtract(before)
    return steps, gained


class _LineMeter:
    """Blames each change of a counter on the user's line that was running."""

    def __init__(self, read: Callable[[], int]) -> None:
        self.changes: Counter[Stack] = Counter()
        self._read = read
        self._line: Stack = ()
        self._last = 0
        self._budget = PHASE_SECONDS  # for the readings, since one step may run thousands of lines

    def resume(self) -> None:
        self._line = ()
        for frame, _ in walk_stack(sys._getframe()):  # under `watch`, the script's frames already run
            if is_user_file(frame.f_code.co_filename):
                frame.f_trace = self._trace
                self._line = self._line or stack_of(frame)[:1]
        self._last = self._read()
        sys.settrace(self._trace)

    def pause(self, previous: Any) -> None:
        sys.settrace(previous)
        self._settle()
        for frame, _ in walk_stack(sys._getframe()):
            if frame.f_trace == self._trace:
                frame.f_trace = previous

    def _settle(self) -> None:
        if self._budget > 0:
            start, now = time.monotonic(), self._read()
            if self._line:
                self.changes[self._line] += now - self._last
            self._last, self._budget = now, self._budget - (time.monotonic() - start)

    def _trace(self, frame: FrameType, event: str, argument: object) -> Any:
        if not is_user_file(frame.f_code.co_filename):
            return None
        self._settle()
        running = stack_of(frame.f_back if event == "return" else frame)
        self._line = tuple(entry for entry in running if is_user_file(entry[0]))[:1] or self._line
        return self._trace


def _changes_by_line(count: int, read: Callable[[], int]) -> _Gains:
    meter, previous = _LineMeter(read), sys.gettrace()
    meter.resume()
    try:
        steps = yield from take_steps(count)
    finally:
        meter.pause(previous)
    return steps, meter.changes


def _graph_lines(count: int, workload: object, per_step: float) -> _Gains:
    """Anomaly mode notes on each new node where it was made. The bytes are shared out by node."""
    was_enabled, checked_nan = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
    torch.set_anomaly_enabled(True, check_nan=was_enabled and checked_nan)
    try:
        steps = yield from take_steps(count)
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
