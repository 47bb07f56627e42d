"""Joins a suspect with its evidence, and says whether it is excused."""

from dataclasses import dataclass

from memleak.analysis.growth import Suspect, describe_rate
from memleak.analysis.trend import Run, assess
from memleak.capture.file import Recording
from memleak.capture.kinds import LONG_PATIENCE, MIB, NATIVE, PEAK, PLAIN_RATE, Method
from memleak.capture.records import Evidence, Stop
from memleak.model.results import Resource
from memleak.model.units import format_bytes

_TRACED_SHARE = 1 / 4  # of a heap's growth that ignored lines must account for, since tracing misses some
_FILL_MARGIN = 1.25  # that step is estimated from the items of one moment
_KERNEL_BYTES = 64 * MIB  # oneDNN's cache of 1,024 kernels, and MKL's buffers
_MALLOC_KEEPS = 64 * MIB  # glibc gives freed memory back only above a threshold, which rises up to this


def whereabouts(evidence: Evidence) -> str:
    sites, retainers = evidence.lines.sites[:1], evidence.holders.retainers[:1]
    return "".join([*(f" at {s.file}:{s.line}" for s in sites), *(f", in {path}" for path in retainers)])


@dataclass
class Case:
    """All that is known about one suspect."""

    suspect: Suspect
    recording: Recording

    def __post_init__(self) -> None:
        self.status, self.settings = self.recording.status, self.recording.plan.settings
        self.evidence = self.status.diagnoses.evidence.get(self.suspect.key, Evidence())
        self.lines, self.holders, self.steps = (
            self.evidence.lines,
            self.evidence.holders,
            self.recording.steps,
        )

    @property
    def room(self) -> int | None:
        """The bytes that are left where it grows."""
        room, suspect = self.status.room, self.suspect
        if not suspect.kind.takes_room or suspect.device not in room.free:
            return None
        since = 0 if self.status.stop else self.steps - room.step
        return max(0, round(room.free[suspect.device] - suspect.trend.per_step * since))

    @property
    def resource(self) -> Resource | None:
        return self.evidence.resource or self.suspect.kind.resource

    @property
    def per_step(self) -> float:
        """The rate that is held against the workload."""
        suspect, lines = self.suspect, self.lines
        is_blurred = suspect.kind.method is Method.BLOCKS and suspect.trend.is_rough and lines.per_step
        if lines.ignored_sites or lines.is_rate_better or is_blurred:
            return lines.per_step
        is_log_beside = self.evidence.resource == "native" and self.holders.is_plain
        return suspect.trend.per_step - (suspect.python_per_step if is_log_beside else 0)

    @property
    def rate(self) -> str:
        return describe_rate(self.resource, round(self.per_step, 2))

    @property
    def is_scoped(self) -> bool:
        """Whether only the locals of a call hold it, and that call is no part of the training loop."""
        holders, child = self.holders, self.status.child
        is_in_evaluation = (
            child and child.shared_depth is not None and holders.local_depth > child.shared_depth
        )
        is_in_library = self.status.progress.counts_calls and holders.is_library_local
        return not holders.graph_nodes and bool(is_in_evaluation or is_in_library)

    @property
    def _is_small_heap(self) -> bool:
        is_heap = self.suspect.kind.is_heap and self.suspect.is_growing
        return is_heap and not self.settings.strict and self.per_step < PLAIN_RATE

    @property
    def _may_be_log(self) -> bool:
        """Whether it is small Python growth, and the workload ended before it could be diagnosed."""
        is_python = self.suspect.python_per_step >= self.per_step / 2
        return self._is_small_heap and is_python and self.holders.is_plain is None

    @property
    def is_unexamined(self) -> bool:
        """Whether nothing tells it from a log."""
        return self._may_be_log and self.suspect.is_plain is None

    @property
    def is_untraced(self) -> bool:
        """Whether it would have had a line, had the workload not ended."""
        is_traceable = self.suspect.kind.method in (Method.BLOCKS, Method.HEAP, Method.COUNTER)
        return is_traceable and self.status.stop is Stop.ENDED and not self.lines.sites

    @property
    def is_tolerated(self) -> bool:
        kind = self.suspect.kind
        tolerated = self.settings.tolerate.get("cycle" if kind.finding == "cycle" else self.resource or "")
        # Growth that is in doubt may come seldom, and then its rate so far says too little.
        rate = self.per_step if self.suspect.is_growing else self.suspect.trend.bound
        return tolerated is not None and rate <= tolerated

    def excuse(self) -> str | None:
        """Say why this growth is accepted, if it is. Nothing else accepts any."""
        subject, place = self.suspect.subject, whereabouts(self.evidence)
        if self._is_ignored:
            return self.ignored_note()
        if self.is_tolerated:
            return f"{subject} grows by {self.rate}, which is tolerated."
        if self._is_log:
            return f"Python data grows by {self.rate}{place}. Under 1 KiB, only --strict fails it."
        if self._has_run_out:
            return None
        if self.suspect.is_afresh or self.holders.is_afresh:
            cause = "This is not a leak: larger blocks replace the old ones, as when inputs get larger"
            return f"{subject} rises by {self.rate}. {cause}."
        if self.is_scoped and self.status.stop is Stop.ENDED:
            return f"{subject} grew by {self.rate}{place}, and was freed when that call returned."
        if self._has_filled:
            return f"{subject} has stopped growing. {self.describe_bound()}"
        if self.holders.buffer and not self.runs_out_within(self._steps_to_fill_buffer):
            return f"{subject} grows by {self.rate}{place}. {self.describe_buffer()}"
        if self.evidence.has_compared and self.may_be_cached_by_shape:
            cause = "No variable holds it, and torch's libraries keep a kernel or buffer for each new shape"
            return f"{subject} grows by {self.rate} while the steps get larger. {cause}."
        if self._is_kept_by_malloc:
            return (
                f"{subject} grows by {self.rate}, but the total is within what malloc may keep after a free."
            )
        return None

    @property
    def _is_ignored(self) -> bool:
        suspect, lines = self.suspect, self.lines
        is_exact = suspect.kind.method is Method.BLOCKS
        is_seen = is_exact or lines.ignored_per_step >= _TRACED_SHARE * suspect.trend.per_step
        return bool(lines.ignored_sites) and is_seen and lines.per_step <= suspect.kind.limit.per_step

    @property
    def _is_log(self) -> bool:
        if self._may_be_log:
            return bool(self.suspect.is_plain)
        return self._is_small_heap and bool(self.holders.is_plain) and self.evidence.resource == "python"

    @property
    def _has_filled(self) -> bool:
        """Whether its last rise came when the container that held it was due to be full."""
        trend = self.suspect.trend
        has_stopped = self.steps_until_bound == 0 and (trend.ended_at or not self.suspect.is_growing)
        return bool(has_stopped) and (trend.last_rise or 0) <= _FILL_MARGIN * self.steps_to_fill

    @property
    def _has_run_out(self) -> bool:
        return self.status.stop in (Stop.DANGER, Stop.GROWTH) or self.recording.has_run_out

    @property
    def may_be_cached_by_shape(self) -> bool:
        """Whether the native heap grows early on, under no known name, while the steps get larger."""
        is_young = self.steps < LONG_PATIENCE and self.per_step * self.steps < _KERNEL_BYTES
        is_candidate = self.suspect.kind is NATIVE and is_young and not self.holders.is_named
        peaks = self.recording.series_of(PEAK) if is_candidate else []
        return any(assess(peak.steps, peak.values, Run.WAS_CUT).state == "growing" for peak in peaks)

    @property
    def _is_kept_by_malloc(self) -> bool:
        is_nameless = self.suspect.kind.method is Method.PAGES and not self.holders.is_named
        return is_nameless and self.per_step * self.steps < _MALLOC_KEEPS

    def ignored_note(self) -> str:
        places = ", ".join(f"{site.file}:{site.line}" for site in self.lines.ignored_sites[:3])
        rate = describe_rate(self.resource, self.lines.ignored_per_step)
        return f"{self.suspect.subject} grows by {rate} at an ignored site: {places}."

    @property
    def steps_to_fill(self) -> int:
        """After how many steps in all the container that bounds the growth is full."""
        bound = self.holders.bound
        assert bound is not None
        return round(bound.capacity * (self.holders.named_at + self.settings.warmup) / max(1, bound.items))

    @property
    def steps_until_bound(self) -> int | None:
        """How much longer the growth lasts, where a container ends it before memory does."""
        if self.holders.bound is None or not self.holders.bound.items:
            return None
        steps = max(0, self.steps_to_fill - self.steps - self.settings.warmup)
        return None if self.runs_out_within(steps) else steps

    @property
    def _steps_to_fill_buffer(self) -> float:
        buffer = self.holders.buffer
        assert buffer is not None
        return max(0, (buffer.size - buffer.resident) / self.per_step - (self.steps - self.holders.named_at))

    def runs_out_within(self, steps: float) -> bool:
        return self.room is not None and steps * self.per_step > self.room

    def describe_bound(self) -> str:
        bound, steps = self.holders.bound, self.steps_to_fill
        assert bound is not None
        end = f"after about {steps:,} steps"
        end += f" and {format_bytes(steps * self.per_step)}" if self.suspect.is_growing else ""
        return f"The growth is bounded: {bound.container} stops at {bound.capacity:,} items, {end}."

    def describe_buffer(self) -> str:
        assert self.holders.buffer is not None
        size, steps = format_bytes(self.holders.buffer.size), round(self.steps + self._steps_to_fill_buffer)
        return f"It takes memory only as it is written, and will take {size} after about {steps:,} steps."
