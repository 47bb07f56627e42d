"""Diagnoses tensor growth and tensors in reference cycles."""

import gc
from collections import Counter
from collections.abc import Callable

from memleak.agent.diagnosis.hints import hint_for_loop
from memleak.agent.diagnosis.investigation import PHASE_SECONDS, Collect, Investigation, take_steps
from memleak.agent.diagnosis.lines import changes_by_line
from memleak.agent.diagnosis.paths import length_of
from memleak.agent.diagnosis.retainers import add_retainers, addresses_of, loop_holding
from memleak.agent.diagnosis.sites import Census, blame, growing_places, has_fallen, reference_census
from memleak.agent.diagnosis.walk import is_array
from memleak.agent.probes.base import Meter, TensorProbe
from memleak.capture.records import Evidence, Lines
from memleak.model.places import Place, Places
from memleak.system.stacks import Stack, raise_if_from_signal_handler

_ENOUGH_CENSUSES = 4
_FEWEST_STEPS = 2  # from one to the next
Fresh = Callable[[], set[int]]
_CENSUS_SPACING = 2 ** (1 / 4)  # on a GPU each one takes a snapshot, so they thin out as the run goes on


class SiteTracker:
    """Traces a device's allocations, and notes now and then how many live bytes each line holds."""

    def __init__(self, probe: TensorProbe, places: Places, step: int) -> None:
        self.probe, self.places = probe, places
        self.censuses: list[Census] = []
        self.is_released = False  # the growth went with the workload's end, so nothing holds it now
        self._started = step
        self._meter = Meter(probe, reset_peak=False)
        probe.start_tracing()

    def close(self) -> None:
        self.probe.stop_tracing()

    def is_due(self, step: int) -> bool:
        return step > (self.censuses[-1].step * _CENSUS_SPACING if self.censuses else max(0, self._started))

    def count(self, step: int, *, has_ended: bool = False) -> None:
        by_stack = self.probe.bytes_by_stack()
        sizes = self.places.group(by_stack)
        sizes[Place(None, False)] += self._meter.read().live - sum(sizes.values())
        if has_ended and (growing := growing_places(self.censuses)):
            lost = sum(self.censuses[-1].sizes[place] - sizes[place] for place in growing)
            self.is_released = lost > sum(growth.size for growth in growing.values()) / 2
        if not self.is_released and (not self.censuses or self.censuses[-1].step < step):
            self.censuses.append(Census(step, sizes, by_stack))


def investigate_growth(
    tracker: SiteTracker, step: int, gap: float, workload: object, collect: Collect, fresh: Fresh | None
) -> Investigation:
    """Most runs have traced enough by now. The others take a few steps more. See too `explain_growth`."""
    if len(tracker.censuses) < _ENOUGH_CENSUSES or not growing_places(tracker.censuses):
        for _ in range(_ENOUGH_CENSUSES + 1):
            taken = yield from take_steps(max(_FEWEST_STEPS, int(gap)), PHASE_SECONDS / _ENOUGH_CENSUSES)
            step += taken
            if not taken:
                break
            collect()
            tracker.count(step)
            if gap > _FEWEST_STEPS and len(tracker.censuses) > 2 and growing_places(tracker.censuses):
                break  # each further one would take an epoch, and the names may go
    evidence, keeper = explain_growth(tracker, workload, fresh)
    if evidence.holders.graph_nodes and length_of(keeper):  # the line that stores it is the one to change
        _, added = yield from changes_by_line(max(_FEWEST_STEPS, int(gap)), lambda: length_of(keeper) or 0, 1)
        evidence.kept_at = next(iter(tracker.places.sites(tracker.places.group(added))), None)
    return evidence


def explain_growth(
    tracker: SiteTracker, workload: object, fresh: Fresh | None = None
) -> tuple[Evidence, object]:
    """Return what the censuses so far show, and the collection that holds it, if one does.

    Where no blocks pile up, `fresh` gives those that only follow the input, and so are not to blame.
    """
    censuses, gains = tracker.censuses, Counter[Stack]()
    growing = growing_places(censuses)
    if addresses := fresh and fresh():
        blocks = tracker.probe.blocks_from(lambda stack: tracker.places.of(stack) in growing)
        copying = {tracker.places.of(block.stack) for block in blocks if block.address not in addresses}
        growing = {place: growth for place, growth in growing.items() if place in copying} or growing
    if growing:
        gains = Counter(censuses[-1].by_stack) - Counter(censuses[reference_census(censuses)].by_stack)
    for stack, _ in reversed(gains.most_common()):
        tracker.places.prefer(stack)
    sizes = {place: growth.size for place, growth in growing.items()}
    lines = Lines(
        sites=tracker.places.sites(sizes, ignored=False),
        ignored_sites=tracker.places.sites(sizes, ignored=True),
        per_step=sum(growth.per_step for place, growth in growing.items() if not place.is_ignored),
        ignored_per_step=sum(growth.per_step for place, growth in growing.items() if place.is_ignored),
        traced_steps=censuses[-1].step - censuses[0].step if censuses else 0,
        is_rate_better={growth.is_exact for growth in growing.values()} == {True} and has_fallen(censuses),
    )
    evidence = Evidence(lines)
    if tracker.is_released:
        return evidence, None
    blamed = {place for place in growing if not place.is_ignored}
    blocks = tracker.probe.blocks_from(lambda stack: tracker.places.of(stack) in blamed)
    # A line that leaks may also allocate what is rightly alive, such as gradients.
    blocks = [block for block in blocks if block.stack in gains or not block.stack] or blocks
    try:
        return evidence, add_retainers(evidence, blocks, workload, count_grows=fresh is None)
    except Exception as error:  # the sites are worth having alone
        raise_if_from_signal_handler(error)
        evidence.failure = f"{type(error).__name__}: {error}"
        return evidence, None


def investigate_cycle(probe: TensorProbe, places: Places, gap: float, collect: Collect) -> Investigation:
    """Keep the garbage of a few steps, to look at its loops before it is freed."""
    evidence = Evidence()
    collect()
    flags, first = gc.get_debug(), len(gc.garbage)
    probe.start_tracing()
    try:
        try:
            gc.set_debug(flags | gc.DEBUG_SAVEALL)
            steps = 0
            for _ in range(4):  # a loop may become garbage only a few steps after it was made
                steps += yield from take_steps(max(1, int(gap) // 2), PHASE_SECONDS / 4)
            collect()
            _describe_loop(evidence, gc.garbage[first:], {block.address for block in probe.blocks()})
            held = Counter(probe.bytes_by_stack())
        finally:
            gc.set_debug(flags)
            del gc.garbage[first:]
        collect()
        freed = places.group(held - Counter(probe.bytes_by_stack()))
    finally:
        probe.stop_tracing()
    blame(places, evidence, freed, steps)
    return evidence


def _describe_loop(evidence: Evidence, garbage: list[object], addresses: set[int]) -> None:
    holders = [thing for thing in garbage if addresses.intersection(addresses_of(thing))]
    holders += [part for thing in garbage for part in gc.get_referents(thing) if is_array(part)]
    for held in holders[:: max(1, len(holders) // 8)]:
        if found := loop_holding(held, garbage):
            loop, tail = found
            text = f"the cycle {loop.text}" + (f", which holds {tail.text}" if tail else "")
            if text not in evidence.holders.retainers:
                evidence.holders.retainers.append(text)
            evidence.holders.hint = evidence.holders.hint or hint_for_loop(loop)
