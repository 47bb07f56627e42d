"""Joins the suspects of a capture with their evidence, and says which are excused."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from memleak.analysis.growth import HEAPS, Suspect, describe_rate, find_suspects
from memleak.analysis.heaps import PLAIN_RATE
from memleak.analysis.trend import LEAST_STEPS, MIN_STEPS
from memleak.capture.file import Recording
from memleak.capture.records import Evidence, Status, Stop
from memleak.model.results import COUNTED_RESOURCES, Series
from memleak.model.units import format_bytes
from memleak.settings import Settings

# Batches on their way to the parent move every counter of a helper, and its small leaks harm nobody.
_HELPER_BYTES = 1024**2
# torch keeps about 1 KiB for each NCCL collective until its watchdog wakes, ten times a second.
_NCCL_BACKLOG_BYTES = 256 * 1024
_MOST_NODE_BYTES = 4096  # an autograd node takes some 500 to 1,500


@dataclass
class Case:
    """All that is known about one suspect."""

    suspect: Suspect
    evidence: Evidence
    room: int | None  # bytes left where it grows
    steps: int  # that were measured
    status: Status
    settings: Settings

    @property
    def per_step(self) -> float:
        """The rate that is held against the workload."""
        suspect, evidence = self.suspect, self.evidence
        if evidence.ignored_sites or evidence.is_rate_better or (suspect.is_rate_rough and evidence.per_step):
            return evidence.per_step
        is_log_beside = evidence.resource == "native" and evidence.is_plain
        return suspect.trend.per_step - (suspect.python_per_step if is_log_beside else 0)

    @property
    def is_scoped(self) -> bool:
        """Whether only the locals of a call hold it, and that call is no part of the training loop."""
        evidence, child = self.evidence, self.status.child
        is_evaluations = (
            child and child.shared_depth is not None and evidence.local_depth > child.shared_depth
        )
        is_librarys = self.status.counts_calls and evidence.is_library_local
        return not evidence.graph_nodes and bool(is_evaluations or is_librarys)

    @property
    def _is_small_heap(self) -> bool:
        return self.suspect.name in HEAPS and not self.settings.strict and self.per_step < PLAIN_RATE

    @property
    def _may_be_log(self) -> bool:
        """Whether it is small Python growth, and the workload ended before it could be diagnosed."""
        is_python = self.suspect.python_per_step >= self.per_step / 2
        return self._is_small_heap and is_python and self.evidence.is_plain is None

    @property
    def is_unexamined(self) -> bool:
        """Whether nothing tells it from a log."""
        return self._may_be_log and self.suspect.is_plain is None

    @property
    def _is_log(self) -> bool:
        if self._may_be_log:
            return bool(self.suspect.is_plain)
        return self._is_small_heap and bool(self.evidence.is_plain) and self.evidence.resource == "python"

    @property
    def is_untraced(self) -> bool:
        """Whether it would have had a line, had the workload not ended."""
        is_traceable = (
            self.suspect.name in ("tensor", *HEAPS, *COUNTED_RESOURCES) and not self.suspect.is_seldom
        )
        return is_traceable and self.status.stop is Stop.ENDED and not self.evidence.sites

    def _whereabouts(self) -> str:
        sites, retainers = self.evidence.sites[:1], self.evidence.retainers[:1]
        return "".join([*(f" at {s.file}:{s.line}" for s in sites), *(f", in {path}" for path in retainers)])

    def excuse(self) -> str | None:
        """Say why this growth is accepted, if it is."""
        suspect, evidence = self.suspect, self.evidence
        rule, tolerated = suspect.rule, suspect.tolerated_rate(self.settings.tolerate)
        if evidence.ignored_sites and evidence.per_step <= max(rule.allowance, tolerated):
            is_seen = suspect.name == "tensor" or evidence.ignored_per_step >= 0.25 * suspect.trend.per_step
            return self.ignored_note() if is_seen else None
        rate = describe_rate(rule.resource, round(self.per_step, 2))
        if suspect.is_rate_rough and 0 < evidence.per_step <= tolerated:
            return f"{suspect.subject} grows by {rate}, which is tolerated."
        if self._is_log:
            return f"Python data grows by {rate}{self._whereabouts()}. Under 1 KiB, only --strict fails it."
        if self.is_scoped and self.status.stop is Stop.ENDED:
            return f"{suspect.subject} grew by {rate}{self._whereabouts()}, and went when that call returned."
        return None

    def ignored_note(self) -> str:
        places = ", ".join(f"{site.file}:{site.line}" for site in self.evidence.ignored_sites[:3])
        rate = describe_rate(self.suspect.rule.resource, self.evidence.ignored_per_step)
        return f"{self.suspect.subject} grows by {rate} at an ignored site: {places}."

    @property
    def steps_to_fill(self) -> int:
        """After how many steps in all the container that bounds the growth is full."""
        bound = self.evidence.bound
        assert bound is not None
        return round(bound.capacity * (self.evidence.named_at + self.settings.warmup) / max(1, bound.items))

    @property
    def steps_until_bound(self) -> int | None:
        """How much longer the growth lasts, where a container ends it before memory does."""
        if self.evidence.bound is None or not self.evidence.bound.items:
            return None
        steps = max(0, self.steps_to_fill - self.steps - self.settings.warmup)
        return None if self.runs_out_within(steps) else steps

    def runs_out_within(self, steps: int) -> bool:
        return self.room is not None and steps * self.per_step > self.room

    def describe_bound(self) -> str:
        bound, steps = self.evidence.bound, self.steps_to_fill
        assert bound is not None
        end = f"after about {steps:,} steps and {format_bytes(steps * self.per_step)}"
        return f"The growth is bounded: {bound.container} stops at {bound.capacity:,} items, {end}."


def cases_of(recording: Recording, suspects: Sequence[Suspect]) -> list[Case]:
    status, cases = recording.status, []
    for suspect in suspects:
        is_memory = suspect.rule.resource in ("tensor", "python", "native")
        room = status.room.get(suspect.device) if is_memory else None
        if room is not None and status.stop is None:
            room = max(0, round(room - suspect.trend.per_step * (recording.steps - status.room_step)))
        evidence = status.evidence.get(suspect.key, Evidence())
        cases.append(Case(suspect, evidence, room, recording.steps, status, recording.plan.settings))
    return cases


def slacks_of(recording: Recording) -> dict[str, float]:
    """Return the totals that are no leak in this process, where they differ from the rules'."""
    uses_nccl = recording.plan.rank is not None and (recording.status.facts.device or "").startswith("cuda")
    return {"native": _NCCL_BACKLOG_BYTES} if uses_nccl else {}


def current_suspects(recording: Recording) -> list[Suspect]:
    """Return what grows or may grow in a run that goes on."""
    suspects, _ = find_suspects(
        recording.series, recording.plan.settings, final=False, slacks=slacks_of(recording)
    )
    return _that_matter(recording, suspects, share=0.25)  # so that a review comes before it matters


def final_suspects(recording: Recording) -> tuple[list[Suspect], list[str]]:
    """Return what grows or may grow now that no more steps will come, and notes on the rest."""
    status, settings, series = recording.status, recording.plan.settings, recording.series
    if status.stop is Stop.SETTLED:  # the steps after that review belong to the diagnosis
        reviewed = [_until(one, status.reviewed_at) for one in series]
        suspects, notes = find_suspects(reviewed, settings, final=False, slacks=slacks_of(recording))
        return _that_matter(recording, suspects, share=1), notes
    if recording.steps < LEAST_STEPS:
        if not (status.stop is Stop.DANGER or (status.failure and status.failure.is_out_of_memory)):
            return [], []
        # So little was measured that the warm-up has to count.
        series = [replace(one, steps=[x + settings.warmup for x in one.steps]) for one in series]
    suspects, notes = find_suspects(
        series, settings, final=True, last_bytes=status.last_bytes, slacks=slacks_of(recording)
    )
    return _that_matter(recording, suspects, share=1), notes


def _until(series: Series, last: int) -> Series:
    end = sum(step <= last for step in series.steps)
    return replace(series, steps=series.steps[:end], values=series.values[:end])


def _that_matter(recording: Recording, suspects: list[Suspect], share: float) -> list[Suspect]:
    """Drop heap growth that kept graphs explain. A child's must have reached `share` of a notable amount."""
    status = recording.status
    tensors = (status.evidence.get(one.key) for one in suspects if one.name == "tensor" and one.is_growing)
    if nodes := sum(evidence.graph_nodes for evidence in tensors if evidence):
        kept = max(1, *(one.blocks_per_step for one in suspects))
        most = kept * nodes * _MOST_NODE_BYTES
        suspects = [one for one in suspects if one.name not in HEAPS or one.trend.per_step > most]
    if not (status.is_helper or status.is_evaluation):
        return suspects
    least = {one.name: MIN_STEPS if one.unit == "count" else _HELPER_BYTES for one in recording.series}
    if status.is_evaluation:
        least["tensor"] = 0
        suspects = [one for one in suspects if one.is_growing or (one.name == "tensor" and share < 1)]
        return [one for one in suspects if one.trend.per_step * recording.steps >= share * least[one.name]]
    growing = (suspect for suspect in suspects if suspect.is_growing)
    return [one for one in growing if one.trend.per_step * recording.steps >= share * least[one.name]]
