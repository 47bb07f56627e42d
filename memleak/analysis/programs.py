"""Chooses which of a job's programs the report is about, and groups them by the job whose ranks they are."""

import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from memleak.analysis.ranks import Outcome
from memleak.analysis.trend import MIN_STEPS
from memleak.analysis.verdict import describe_ending
from memleak.capture.file import Recording
from memleak.capture.records import Stop
from memleak.model.results import decide

_NO_TORCH = "No process of the command imported torch."
_ASKED_TO_STOP = [code for number in (signal.SIGINT, signal.SIGTERM) for code in (-number, 128 + number)]
_MOST_NAMES = 5


@dataclass(frozen=True, eq=False)
class Process:
    """One that the supervisor has started, or a program below it."""

    outcome: Outcome
    recording: Recording
    folder: str

    @property
    def parent(self) -> str | None:
        program = self.recording.status.program
        return program.parent if program else None

    @property
    def is_root(self) -> bool:
        return self.recording.status.program is None

    @property
    def has_failed(self) -> bool:
        return self.outcome.failed_at is not None or self.outcome.result.verdict == "error"

    @property
    def counts_seconds(self) -> bool:
        status = self.recording.status
        return status.progress.counts_seconds and self.outcome.result.counted == status.facts.counted


_Job = list[Process]


def reported(processes: Sequence[Process]) -> list[Outcome]:
    """Return the outcomes to report, by job and by rank. `processes` are in the order of their starts."""
    commands = [one for one in processes if one.recording.plan.is_command]
    if not commands and all(one.is_root for one in processes):
        return [one.outcome for one in processes]
    jobs = _by_job([one for one in processes if one not in commands])
    if not jobs:
        return [_of_command(one, is_alone=True) for one in commands]
    has_failed = any(one.outcome.ending.has_job_failed for one in processes)
    chosen = _chosen(jobs, has_failed=has_failed)
    outcomes, names = [], Counter[str]()
    for number, job in enumerate(chosen):
        names[name := job[0].outcome.result.name] += 1
        name += f" #{names[name]}" * (names[name] > 1)
        for one in sorted(job, key=lambda one: one.outcome.result.rank or 0):
            outcomes.append(replace(one.outcome, job=number, result=replace(one.outcome.result, name=name)))
    if note := _note_on([job for job in jobs if job not in chosen and not _starts(job, chosen)]):
        first = outcomes[0].result
        outcomes[0] = replace(outcomes[0], result=replace(first, notes=[*first.notes, note]))
    if not any(one.has_failed or one.outcome.result.has_run_out for job in chosen for one in job):
        failed = (one for one in commands if one.outcome.ending.has_job_failed)
        own = (one for one in failed if one.outcome.ending.exit_code not in _ASKED_TO_STOP)
        outcomes += [replace(_of_command(one, is_alone=False), job=len(chosen)) for one in own]
    return outcomes


def _by_job(processes: Sequence[Process]) -> list[_Job]:
    """Ranks have one launcher, or the first has started the others."""
    jobs: list[_Job] = []
    for process in processes:
        rank = process.outcome.result.rank
        peers = (
            job
            for job in reversed(jobs)
            if rank is not None and all(one.outcome.result.rank not in (None, rank) for one in job)
            if process.parent in (job[0].parent, job[0].folder)
        )
        if job := next(peers, None):
            job.append(process)
        else:
            jobs.append([process])
    return jobs


def _starts(job: _Job, others: Sequence[_Job]) -> bool:
    folders = {one.folder for one in job}
    return any(one.parent in folders for other in others if other is not job for one in other)


def _is_main_work(job: _Job, jobs: Sequence[_Job]) -> bool:
    """A launcher, a preparation of data and a short trial are not what the user asks about."""
    for one in job:
        result, stop = one.outcome.result, one.recording.status.stop
        if one.counts_seconds:
            if stop is not Stop.ENDED and not _starts(job, jobs) and result.steps >= MIN_STEPS:
                return True
        elif (
            result.counted
            and (one.is_root or result.verdict in ("pass", "fail") or result.steps >= MIN_STEPS)
        ) or (result.counted and stop is not Stop.ENDED):
            return True
    return False


def _chosen(jobs: list[_Job], *, has_failed: bool) -> list[_Job]:
    failed = [job for job in jobs if any(one.has_failed or one.outcome.result.has_run_out for one in job)]
    # A launcher fails when its program does, and a command may well try something that is allowed to.
    culprits = [job for job in failed if not _starts(job, failed) and (has_failed or job[0].is_root)]
    full = [job for job in jobs if any(one.outcome.result.has_run_out for one in job)]
    innermost = [job for job in jobs if not _starts(job, jobs)]
    counted = [job for job in jobs if any(one.outcome.result.counted for one in job)]
    main = [job for job in jobs if _is_main_work(job, jobs)]
    main = main or [job for job in counted if not job[0].counts_seconds]
    main = main or ([] if culprits else [job for job in counted if job in innermost] or innermost[-1:])
    return [job for job in jobs if job in main or job in culprits or job in full]


def _note_on(left_out: Sequence[_Job]) -> str | None:
    names = list(dict.fromkeys(job[0].outcome.result.name for job in left_out))
    listed = ", ".join(names[:_MOST_NAMES]) + f" and {len(names) - _MOST_NAMES:,} more" * (
        len(names) > _MOST_NAMES
    )
    return f"These ran too, but took too few steps to be judged: {listed}." if names else None


def _of_command(command: Process, *, is_alone: bool) -> Outcome:
    """One that `is_alone` has started no program that was measured."""
    outcome, plan = command.outcome, command.recording.plan
    if command.recording.status.is_refused or outcome.ending.fault:
        return outcome
    draft, ending = replace(plan.draft, rank=plan.rank), outcome.ending
    event, cause = describe_ending(ending, plan), f"Nothing was measured. {ending.unarmed or _NO_TORCH}"
    error = event and " ".join([f"The command {event}.", *[cause] * is_alone])
    return Outcome(decide(draft, doubt=cause, error=error), ending, blind_spots=[cause] * is_alone)
