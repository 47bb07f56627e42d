"""Joins the suspects of a capture with their evidence, and puts each into words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from memleak.analysis.growth import FRAGMENTATION_HINT, HEAPS, RULES, Suspect, describe_rate, find_suspects
from memleak.analysis.trend import MIN_STEPS
from memleak.model.results import Finding, Series
from memleak.model.units import format_bytes
from memleak.recording.capture import Recording
from memleak.recording.records import Evidence, Stop

LEAST_STEPS = 8  # for any finding about growth
# Batches on their way to the parent move every counter of a helper, and its small leaks harm nobody.
_HELPER_BYTES = 1024**2
_DIAGNOSED_SUBJECTS = {"graph": "The autograd graph"} | {name: RULES[name].subject for name in HEAPS}
_HINTS = {
    "checkpoint": "Each save holds more than the last. `memleak inspect` shows a checkpoint's bytes by key.",
    "copied": "A forked child copies each page that it writes to, and in Python reading an object writes its "
    "reference count. Keep the dataset in tensors, NumPy or Arrow arrays, not in a list or dict of objects.",
    "driver": "Look at what allocates without torch: NCCL communicators, extensions, paged optimizers.",
    "pinned": "Pinned tensors are kept, such as batches from a DataLoader with pin_memory=True.",
    "stranded": FRAGMENTATION_HINT,
    "inactive_split": FRAGMENTATION_HINT,
}


@dataclass
class Case:
    """All that is known about one suspect."""

    suspect: Suspect
    evidence: Evidence
    room: int | None  # bytes left where it grows
    steps_run: int  # warm-up included

    @property
    def per_step(self) -> float:
        """The rate that is held against the workload."""
        suspect, evidence = self.suspect, self.evidence
        if evidence.ignored_sites or evidence.is_rate_better or (suspect.is_rate_rough and evidence.per_step):
            return evidence.per_step
        return suspect.trend.per_step

    def excuse(self, tolerate: Mapping[str, float]) -> str | None:
        """Say why this growth is accepted, if it is."""
        suspect, evidence = self.suspect, self.evidence
        rule, tolerated = suspect.rule, suspect.tolerated_rate(tolerate)
        if evidence.ignored_sites and evidence.per_step <= max(rule.allowance, tolerated):
            is_seen = suspect.name == "tensor" or evidence.ignored_per_step >= 0.25 * suspect.trend.per_step
            return self.ignored_note() if is_seen else None
        if suspect.is_rate_rough and 0 < evidence.per_step <= tolerated:
            rate = describe_rate(rule.resource, self.per_step)
            return f"{suspect.subject} grows by {rate}, which is tolerated."
        return None

    def ignored_note(self) -> str:
        places = ", ".join(f"{site.file}:{site.line}" for site in self.evidence.ignored_sites[:3])
        rate = describe_rate(self.suspect.rule.resource, self.evidence.ignored_per_step)
        return f"{self.suspect.subject} grows by {rate} at an ignored site: {places}."

    @property
    def steps_until_bound(self) -> int | None:
        """How much longer the growth lasts, where a container ends it before memory does."""
        bound = self.evidence.bound
        if bound is None or not bound.items:
            return None
        steps = round((bound.capacity - bound.items) * self.steps_run / bound.items)
        return None if self.runs_out_within(steps) else steps

    def runs_out_within(self, steps: int) -> bool:
        return self.room is not None and steps * self.per_step > self.room

    def describe_bound(self) -> str:
        bound = self.evidence.bound
        assert bound is not None
        steps = round(bound.capacity * self.steps_run / max(1, bound.items))
        end = f"after about {steps:,} steps and {format_bytes(steps * self.per_step)}"
        return f"The growth is bounded: {bound.container} stops at {bound.capacity:,} items, {end}."

    def finding(self, rounded_per_step: float | None) -> Finding:
        suspect, evidence, rule = self.suspect, self.evidence, self.suspect.rule
        resource = evidence.resource or rule.resource
        per_step = round(self.per_step, 4)
        per_step = int(per_step) if float(per_step).is_integer() else per_step
        rate = describe_rate(resource, per_step)
        subject = _DIAGNOSED_SUBJECTS.get(evidence.resource or "", suspect.subject)
        if rule.kind == "cycle":
            message = f"Tensors on {suspect.device} are freed only by the cycle collector, {rate}."
        else:
            message = f"{subject} grows by {rate}{', ever more slowly' * suspect.trend.is_slowing}."
        if rounded_per_step and round(rounded_per_step) > round(per_step):
            message += f" With the allocator's rounding that is {describe_rate(resource, rounded_per_step)}."
        if evidence.bound:
            message += f" {self.describe_bound()} That does not fit."
        pace = rounded_per_step or per_step
        is_steady = rule.kind == "growth" and pace > 0 and not suspect.trend.is_slowing
        until_full = int(self.room / pace) if is_steady and self.room is not None else None
        device = None if suspect.name == "checkpoint" else suspect.device
        sites, retainers, hint = evidence.sites, evidence.retainers, evidence.hint or _HINTS.get(suspect.name)
        return Finding(rule.kind, message, resource, device, per_step, sites, retainers, hint, until_full)


def cases_of(recording: Recording, suspects: Sequence[Suspect]) -> list[Case]:
    status, cases = recording.status, []
    for suspect in suspects:
        is_memory = suspect.rule.resource in ("tensor", "python", "native")
        room = status.room.get(suspect.device) if is_memory else None
        if room is not None and status.stop is None:  # it was last read at a review
            room = max(0, round(room - suspect.trend.per_step * (recording.steps - status.reviewed_at)))
        steps = status.examined_at.get(suspect.key, 0) + recording.plan.settings.warmup
        cases.append(Case(suspect, status.evidence.get(suspect.key, Evidence()), room, steps))
    return cases


def current_suspects(recording: Recording) -> list[Suspect]:
    """Return what grows or may grow in a run that goes on."""
    suspects, _ = find_suspects(recording.series, recording.plan.settings.tolerate, final=False)
    return _that_matter(recording, suspects, share=0.25)  # so that a review comes before it matters


def final_suspects(recording: Recording) -> tuple[list[Suspect], list[str]]:
    """Return what grows or may grow now that no more steps will come, and notes on the rest."""
    status, settings, series = recording.status, recording.plan.settings, recording.series
    if status.stop is Stop.SETTLED:  # the steps after that review belong to the diagnosis
        reviewed = [_until(one, status.reviewed_at) for one in series]
        return find_suspects(reviewed, settings.tolerate, final=False)
    if recording.steps < LEAST_STEPS:
        if not (status.stop is Stop.DANGER or (status.failure and status.failure.is_out_of_memory)):
            return [], []
        # So little was measured that the warm-up has to count.
        series = [replace(one, steps=[x + settings.warmup for x in one.steps]) for one in series]
    suspects, notes = find_suspects(series, settings.tolerate, final=True)
    return _that_matter(recording, suspects, share=1), notes


def _until(series: Series, last: int) -> Series:
    end = sum(step <= last for step in series.steps)
    return replace(series, steps=series.steps[:end], values=series.values[:end])


def _that_matter(recording: Recording, suspects: list[Suspect], share: float) -> list[Suspect]:
    """Of a helper process, keep only what has surely grown by `share` of a notable amount."""
    if not recording.status.is_helper:
        return suspects
    least = {one.name: MIN_STEPS if one.unit == "count" else _HELPER_BYTES for one in recording.series}
    growing = (suspect for suspect in suspects if suspect.is_growing)
    return [one for one in growing if one.trend.per_step * recording.steps >= share * least[one.name]]
