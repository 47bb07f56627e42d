"""Finds what a run of calls gathers and may free again, such as an evaluation's outputs or graphs."""

import contextlib
import sys
from collections import Counter
from dataclasses import dataclass

from memleak.agent.diagnosis.tensor_growth import SiteTracker, explain_growth
from memleak.agent.diagnosis.walk import drop_copies_of_locals
from memleak.agent.pause import Pause
from memleak.agent.probes.operators import BackwardPasses, can_observe, next_node
from memleak.agent.probes.sampler import Sampler
from memleak.agent.probes.tensor_usage import TensorUsage
from memleak.analysis.review import has_time_to_diagnose
from memleak.capture.kinds import MIB
from memleak.capture.records import Pile, Plan, Role, Status
from memleak.model.places import Places
from memleak.system.garbage import collector_paused
from memleak.system.stacks import is_user_file, stack_of

_RISES = 2  # in a row, before it is traced
_CENSUSES = 3  # in as many further calls
_NOTABLE_BYTES = MIB  # of tensors without graphs
_TRIES_FOR_EACH, _TRIES = 3, 12  # of one place, and in all
_Level = tuple[int, int]  # blocks and bytes


@dataclass
class _Climb:
    """A run of calls, each of which has left more on a device than the one before."""

    usage: TensorUsage
    level: _Level
    base: int
    peak_before: int
    first_node: int
    rises: int = 0
    place: str | None = None
    tracker: SiteTracker | None = None
    pile: Pile | None = None


@dataclass
class _Followed:
    """A pile of graphs that has had no backward pass so far."""

    climb: _Climb
    passes: BackwardPasses


class PileFinder:
    """Follows the steps, and the forward calls between two of them beyond those that a step usually makes."""

    def __init__(self, sampler: Sampler, status: Status, plan: Plan, paused: Pause) -> None:
        self._sampler, self._status, self._plan, self._paused = sampler, status, plan, paused
        self._workload: object = None
        self._of_calls, self._of_steps = dict[TensorUsage, _Climb](), dict[TensorUsage, _Climb]()
        self._has_dropped = False  # steps that only ever gather are the matter of a review
        self._tries: Counter[str | None] = Counter()
        self._ended, self._followed = list[_Climb](), list[_Followed]()

    def _own_work(self) -> Pause:
        self._sampler.are_heaps_disturbed = True
        return self._paused

    def _may_start(self) -> bool:
        status = self._status
        is_free = has_time_to_diagnose(status) and not (status.diagnoses.is_busy or status.stop)
        return is_free and self._plan.role is not Role.EVALUATION

    @property
    def is_at_rest(self) -> bool:
        return not (self._followed or any(climb.rises for climb in self._of_steps.values()))

    def after_call(self) -> None:
        for usage in self._sampler.usage.values():
            self._observe(self._of_calls, usage, usage.level())

    def after_step(self, workload: object) -> None:
        self._workload = workload
        while self._of_calls:
            self._end(self._of_calls.popitem()[1])
        self._note_peaks()
        for usage in self._sampler.usage.values():
            climb = self._of_steps.get(usage)
            if climb is None or usage.blocks != climb.level[0] or climb.rises or self._followed:
                self._observe(self._of_steps, usage, (usage.blocks, 0))

    def close(self) -> None:
        self._workload = None
        for climbs in (self._of_calls, self._of_steps):
            while climbs:
                self._end(climbs.popitem()[1])
        self._note_peaks()
        self._check_followed(is_last=True)

    def _observe(self, climbs: dict[TensorUsage, _Climb], usage: TensorUsage, level: _Level) -> None:
        climb, is_of_steps, live = climbs.get(usage), climbs is self._of_steps, level[1] or usage.live
        if climb is None or level <= climb.level:
            if climb:
                self._has_dropped |= is_of_steps and climb.rises > _RISES and level < climb.level
                self._end(climb)
            climbs[usage] = _Climb(usage, level, live, usage.peak, next_node())
        else:
            climb.level, climb.rises = level, climb.rises + 1
            if climb.tracker:
                self._count(climb, is_of_steps)
            elif climb.rises >= _RISES and not climb.pile:
                has_graphs = next_node() > climb.first_node
                is_notable = (
                    self._has_dropped and has_graphs
                    if is_of_steps
                    else has_graphs or live - climb.base >= _NOTABLE_BYTES
                )
                if is_notable and self._tries.total() < _TRIES:
                    self._start(climb, None if is_of_steps else _place_of_call())
            if climb.pile:
                climb.pile.calls, climb.pile.size = (
                    climb.rises + 1,
                    (live - climb.base) * (climb.rises + 1) // climb.rises,
                )
        self._check_followed(is_last=False)

    def _start(self, climb: _Climb, place: str | None) -> None:
        is_known = any(
            (pile.place, pile.device) == (place, climb.usage.probe.device)
            for pile in self._status.diagnoses.piles
        )
        if not is_known and self._tries[place] < _TRIES_FOR_EACH and self._may_start():
            self._tries[place] += 1
            climb.place, climb.first_node = place, next_node()
            with self._own_work():
                climb.tracker = SiteTracker(climb.usage.probe, Places(self._plan.settings.ignore), 0)

    def _count(self, climb: _Climb, is_of_steps: bool) -> None:
        assert climb.tracker is not None
        with self._own_work(), collector_paused():
            climb.tracker.count(climb.rises)
            if len(climb.tracker.censuses) < _CENSUSES:
                return
            with contextlib.closing(climb.tracker) as tracker:
                climb.tracker = None
                evidence = explain_growth(tracker, self._workload)[0]
            drop_copies_of_locals(self._workload)
            self._status.diagnoses.piles.append(pile := Pile(climb.usage.probe.device, evidence, climb.place))
            climb.pile, nodes = pile, range(climb.first_node, next_node())
            if evidence.holders.graph_nodes and nodes and can_observe():
                # A step has had its backward pass by now, if it has one, so the next step's nodes must tell.
                nodes = range(nodes.start, nodes.stop + len(nodes) * is_of_steps // _CENSUSES)
                self._followed.append(_Followed(climb, BackwardPasses(nodes)))

    def _end(self, climb: _Climb) -> None:
        if tracker := climb.tracker:
            climb.tracker = None
            with self._own_work():
                tracker.close()
        self._ended += [climb] * bool(climb.pile)

    def _note_peaks(self) -> None:
        """Call once the step's peak has been read."""
        while self._ended:
            if pile := (climb := self._ended.pop()).pile:
                pile.has_set_peak = climb.usage.peak > climb.peak_before

    def _check_followed(self, *, is_last: bool) -> None:
        for followed in [*self._followed]:
            pile, climb = followed.climb.pile, followed.climb
            assert pile is not None
            pile.is_freed = climb.usage.level()[1] < climb.base + pile.size / 2
            # The last run of steps may have been on its way to a backward pass.
            pile.awaits_backward = not followed.passes.has_run and bool(pile.place or pile.is_freed)
            if followed.passes.has_run or pile.is_freed or is_last:
                self._followed.remove(followed)
                followed.passes.close()


def _place_of_call() -> str:
    frames = (frame for frame in stack_of(sys._getframe()) if is_user_file(frame[0]))
    places = (f" at {file.rpartition('/')[2]}:{line}" for file, line, _ in frames)
    return f"the evaluation{next(places, '')}"
