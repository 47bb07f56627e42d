"""One measurement from set-up to result. `run`, `watch`, `check` and the markers all drive this.

The driver runs the workload, and calls `step_done` after each step for as long as that returns True.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from memleak import workload as workload_hooks
from memleak.analysis.growth import PATIENCE, Suspect, find_suspects
from memleak.analysis.limits import PEAK_METRICS
from memleak.analysis.trend import MIN_ADAPTIVE_STEPS
from memleak.devices import registry
from memleak.devices.host_memory import available_bytes
from memleak.diagnosis.evidence import Evidence
from memleak.diagnosis.peaks import PeakTracer
from memleak.emulator.labels import omissions_so_far, with_emulation
from memleak.emulator.notes import Omissions
from memleak.model.results import Result, Site
from memleak.runner.conclusion import Conclusion, judge
from memleak.runner.detective import Detective
from memleak.runner.findings import Case
from memleak.runner.guard import Guard
from memleak.runner.sampler import Sampler, busiest_device
from memleak.settings import Settings

MAX_STEPS = 16384
_FIRST_REVIEW = 4
_VOTE_SECONDS = 0.1


class Ballot(NamedTuple):
    """What one rank wants. Ranks step together, so all follow the combined ballot."""

    wants_steps: bool
    must_end: bool
    next_vote: int  # in steps from now


@dataclass(frozen=True)
class Plan:
    name: str
    settings: Settings
    device: str  # resolved
    folder: Path | None = None  # where checkpoints are saved
    is_watching: bool = False  # the workload runs as long as it likes, and is left its GPU peak counters
    may_overrun: bool = True  # steps beyond `steps` may be taken for a diagnosis
    owns_process: bool = False  # all that the process has done is the workload's
    explain_peaks: bool = False
    snapshot: Path | None = None
    agree: Callable[[Ballot], Ballot] | None = None
    on_pause: Callable[[bool], None] = lambda is_pausing: None  # around work that is not the workload's
    on_verdict: Callable[[Result], None] | None = None  # given the result before steps that only explain it


class Session:
    def __init__(self, plan: Plan) -> None:
        self.plan, self._settings = plan, plan.settings
        self._omissions = Omissions() if plan.owns_process else omissions_so_far()
        self._cleanup = contextlib.ExitStack()
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(registry.cpu_probe().listening())
            self.sampler = Sampler(
                plan.device, plan.settings.warmup, plan.folder, reset_gpu_peaks=not plan.is_watching
            )
            cleanup.callback(self.sampler.close)
            self._peaks = None
            if plan.explain_peaks or any(metric in PEAK_METRICS for metric in plan.settings.limits):
                self._peaks = PeakTracer(plan.device, is_auto=plan.settings.device == "auto")
                cleanup.callback(self._peaks.close)
            self._detective = Detective(self.sampler, plan.settings.ignore)
            cleanup.callback(self._detective.close)
            workload_hooks.recorders.append(self.sampler.record)
            cleanup.callback(workload_hooks.recorders.remove, self.sampler.record)
            self._cleanup = cleanup.pop_all()
        self._guard = Guard(self.sampler, plan.folder)
        self._may_end = plan.is_watching
        self._suspects: list[Suspect] = []
        self._notes: list[str] = []
        self._reviewed_at, self._next_review = 0, _FIRST_REVIEW
        self._taken = self._voted_at = 0
        self._next_vote = 1
        self._started = self._voted_when = time.monotonic()
        self._is_settled = False
        self._conclusion: Conclusion | None = None

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def begin(self, workload: object, *, may_end: bool = False) -> None:
        """Call after set-up. A workload that `may_end` is looked into early, while its locals are alive."""
        self._detective.workload = workload
        self._may_end |= may_end
        self._sample()
        self._started = self._voted_when = time.monotonic()

    @property
    def is_measuring(self) -> bool:
        return self._conclusion is None

    def step_done(self) -> bool:
        """Take the samples, and say whether to run another step."""
        self._taken += 1
        sampler, detective = self.sampler, self._detective
        if self._conclusion is None:
            sampler.step += 1
            self._sample()
        if detective.is_busy:
            sampler.are_heaps_disturbed = True
            self._paused(lambda: detective.advance(has_stepped=True))
            self._is_settled = not detective.is_busy and self._settles()
        if self._conclusion is None and sampler.step == self._settings.steps:
            self._paused(lambda: self._conclude(None, can_step=self.plan.may_overrun))
            self._next_vote = self._taken
        elif self._conclusion is None and sampler.step >= self._next_review and not detective.is_busy:
            self._paused(lambda: sampler.keep_house(self._review))
            if self.plan.agree is None:
                self._next_vote = self._taken
        if self.plan.is_watching:
            return self._conclusion is None or detective.is_busy
        is_overdue = self.plan.agree is None and time.monotonic() - self._voted_when > _VOTE_SECONDS
        return self._vote() if self._taken >= self._next_vote or is_overdue else True

    def _paused(self, work: Callable[[], None]) -> None:
        self.plan.on_pause(True)
        try:
            work()
        finally:
            self.plan.on_pause(False)

    def _sample(self) -> None:
        sampler, detective = self.sampler, self._detective
        sampler.sample_tensors()
        if self._peaks:
            self._peaks.after_step(sampler.step)
        is_review = sampler.step in (self._next_review, self._settings.steps)
        # An investigation fills the heaps itself, so they are not read while one runs.
        if (sampler.is_slow_sample_due or is_review) and not detective.is_busy:
            sampler.sample_slowly(skip_native=detective.tracing_grows_heap)
            if detective.is_census_due:
                sampler.keep_house(detective.take_census)

    def _review(self) -> None:
        step, detective = self.sampler.step, self._detective
        self._reviewed_at = step
        while self._next_review <= step:
            self._next_review *= 2
        self._suspects, self._notes = find_suspects(
            self.sampler.series("cpu"), self._settings.tolerate, final=False
        )
        detective.follow(self._suspects)
        due = [suspect for suspect in self._suspects if suspect.is_growing and self._is_due(suspect)]
        if any(map(self._is_ripe, due)):
            self._announce(self._draw_conclusion(None))
        detective.examine(due, can_step=True)
        self._is_settled = not detective.is_busy and self._settles()

    def _is_ripe(self, suspect: Suspect) -> bool:
        return self._reviewed_at >= suspect.patience and (
            self._settings.steps is None or self.plan.is_watching
        )

    def _is_due(self, suspect: Suspect) -> bool:
        last = self._detective.examined_at.get(suspect.key, 0)
        if self._is_ripe(suspect) and last < suspect.patience:
            return True
        is_old_enough = suspect.name == "tensor" or self._reviewed_at >= 16  # heaps take a while to warm up
        return self._may_end and is_old_enough and self._reviewed_at >= 4 * last

    def _cases(self) -> list[Case]:
        cases = []
        for suspect in self._suspects:
            track = self.sampler.tracks.get(suspect.device)
            is_memory = suspect.rule.resource in ("tensor", "python", "native")
            room = (track.probe.free_bytes() if track else available_bytes()) if is_memory else None
            steps = self._detective.examined_at.get(suspect.key, 0) + self._settings.warmup
            cases.append(Case(suspect, self._detective.evidence.get(suspect.key, Evidence()), room, steps))
        return cases

    def _settles(self) -> bool:
        """Say whether more steps could still change the verdict of the last review."""
        if self._settings.steps is not None or self._conclusion is not None:
            return False
        cases = self._cases()
        growing = [case for case in cases if case.suspect.is_growing]
        if not all(self._is_ripe(case.suspect) for case in growing):
            return False
        held = [case for case in growing if not case.excuse(self._settings.tolerate)]
        if not held:
            return len(growing) == len(cases) and self._reviewed_at >= MIN_ADAPTIVE_STEPS
        elapsed = time.monotonic() - self._started
        affordable = self._taken * (self._settings.max_time - elapsed) / max(elapsed, 1e-9)
        # A container that will fill in time is left to, so that the plateau is measured and not assumed.
        return any(case.steps_until_bound is None or case.steps_until_bound > affordable for case in held)

    def _vote(self) -> bool:
        now, detective = time.monotonic(), self._detective
        per_step = (now - self._voted_when) / (self._taken - self._voted_at)
        wait = min(int(_VOTE_SECONDS / max(per_step, 1e-9)), self._taken // 2)
        danger = self._guard.danger()
        if self._conclusion is None:
            upcoming = min(self._next_review, self._settings.steps or self._next_review)
            wait = min(wait, upcoming - self.sampler.step)
            cause = danger or self._reason_to_end(now)
            ballot = Ballot(not self._is_settled, cause is not None, max(1, wait))
        else:
            cause, ballot = danger, Ballot(detective.is_busy, danger is not None, 1)
        if self.plan.agree:
            ballot = self.plan.agree(ballot)
        self._voted_at, self._voted_when = self._taken, time.monotonic()
        self._next_vote = self._taken + ballot.next_vote
        if self._conclusion is not None:
            return ballot.wants_steps and not ballot.must_end
        if ballot.wants_steps and not ballot.must_end:
            return True
        cause = cause or ("another rank had to stop" if ballot.must_end else None)
        self._paused(lambda: self._conclude(cause, can_step=danger is None, is_starved=danger is not None))
        self._next_vote = self._taken + 1
        ballot = Ballot(detective.is_busy, danger is not None, 1)
        ballot = self.plan.agree(ballot) if self.plan.agree else ballot
        return ballot.wants_steps and not ballot.must_end

    def _reason_to_end(self, now: float) -> str | None:
        if self._settings.steps is not None:
            return None
        if now - self._started > self._settings.max_time:
            return f"the time limit of {self._settings.max_time:g} s was reached"
        growing = [case for case in self._cases() if case.suspect.is_growing] if self._suspects else []
        if any(case.steps_until_bound is not None for case in growing):
            return None
        if self._guard.has_grown_plenty and growing:
            return "it had grown too much to go on"
        is_limit = self.sampler.step >= MAX_STEPS and self._reviewed_at >= MAX_STEPS
        return f"the limit of {MAX_STEPS:,} steps was reached" if is_limit else None

    def _draw_conclusion(self, cause: str | None) -> Conclusion:
        sampler = self.sampler
        device = self.plan.device
        if self._settings.device == "auto" and device != "sim":
            device = busiest_device(sampler.tracks)
        track = sampler.tracks[device]
        metrics = track.metrics() | track.probe.other_metrics() | sampler.recorded
        return Conclusion(device, max(0, sampler.step), sampler.series(device), metrics, cause)

    def _conclude(
        self, cause: str | None, *, can_step: bool, is_alive: bool = True, is_starved: bool = False
    ) -> None:
        """Stop measuring. Any further steps only serve the diagnosis."""
        detective, step = self._detective, self.sampler.step
        if is_alive and not detective.is_busy:
            self.sampler.collect()
            detective.take_census()
        conclusion = self._conclusion = self._draw_conclusion(cause)
        conclusion.was_cut_short = is_alive
        if self._peaks:
            self._peaks.close()
        if not self._is_settled:
            series = conclusion.series
            if is_starved and step < 8:  # so little was measured that the warm-up has to count
                shift = self._settings.warmup
                series = [dataclasses.replace(one, steps=[x + shift for x in one.steps]) for one in series]
            self._suspects, self._notes = find_suspects(series, self._settings.tolerate, final=True)
            if step < 8 and not is_starved:
                self._suspects = []
        growing = [suspect for suspect in self._suspects if suspect.is_growing]
        if self.plan.folder:
            conclusion.inspect_checkpoints(self.plan.folder, self._settings)
        if growing and can_step:
            self._announce(conclusion)
        if not can_step:
            detective.advance(has_stepped=False)
        if not self._is_settled:
            detective.follow(self._suspects)
            # Heap diagnoses are slow, so one that is recent enough is not made again.
            stale = [
                s for s in growing if s.name == "tensor" or detective.examined_at.get(s.key, -1) < step / 4
            ]
            detective.examine(stale, can_step=can_step)

    def _announce(self, conclusion: Conclusion) -> None:
        if self.plan.on_verdict:
            self.plan.on_verdict(self._result(conclusion))

    def peak_sites(self, metric: str, device: str | None) -> list[Site]:
        return self._peaks.sites(metric, device) if self._peaks else []

    def _result(self, conclusion: Conclusion) -> Result:
        tracks = self.sampler.tracks
        judgement = judge(conclusion, self._cases(), self._notes, list(tracks.values()), self._settings)
        judgement.findings = [
            dataclasses.replace(f, sites=self.peak_sites(f.metric, conclusion.device)) if f.metric else f
            for f in judgement.findings
        ]
        has_growth = any(finding.kind == "growth" for finding in judgement.findings)
        if has_growth and conclusion.steps < PATIENCE and self._settings.steps is None:
            judgement.notes.append(
                f"A cache that takes over {conclusion.steps:,} steps to fill would look the same."
            )
        result = judgement.result(
            self.plan.name,
            device=conclusion.device,
            steps=conclusion.steps,
            warmup=self._settings.warmup,
            probe=tracks[conclusion.device].probe.name,
            gpu=tracks[conclusion.device].probe.gpu,
            threads=torch.get_num_threads(),
            cpu_capability=torch.backends.cpu.get_cpu_capability(),
            series=conclusion.series,
        )
        return with_emulation(result, self._omissions)

    def finish(self, cause: str | None = None, *, error: BaseException | None = None) -> Result:
        """Return the result. `cause` says why the workload ended before the session asked it to."""
        self.plan.on_pause(True)
        if error is not None:
            self._detective.workload = error
        if self._conclusion is None:
            self._conclude(cause, can_step=False, is_alive=False, is_starved=is_out_of_memory(error))
        self._detective.advance(has_stepped=False)
        assert self._conclusion is not None
        result = self._result(self._conclusion)
        save = getattr(self.sampler.tracks[self._conclusion.device].probe, "save_snapshot", None)
        if self.plan.snapshot and result.findings:
            is_saved = save is not None and save(self.plan.snapshot)
            note = f"The allocator snapshot is in {self.plan.snapshot}." if is_saved else _NO_SNAPSHOT
            result = dataclasses.replace(result, notes=[*result.notes, note])
        return result


_NO_SNAPSHOT = "No snapshot was saved: only CUDA's native allocator makes them."


def is_out_of_memory(error: BaseException | None) -> bool:
    is_cpu_refusal = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return is_cpu_refusal or isinstance(error, MemoryError | torch.OutOfMemoryError)
