"""Judges the captures of one process and its children, however the process ended."""

import signal
from collections.abc import Sequence
from dataclasses import replace

from memleak.analysis.children import with_children
from memleak.analysis.evaluation import with_evaluation
from memleak.analysis.measurement import examine
from memleak.analysis.out_of_memory import mark_fatal, with_shortages
from memleak.analysis.piles import judge_piles
from memleak.capture.file import BROKEN_OFF, UNSET, Recording
from memleak.capture.records import Cause, Ending, Failure, Plan, Role, Stop
from memleak.model import routine_notes
from memleak.model.results import Result, decide

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
_EVENTS = {
    Cause.TIMEOUT: "timed out after {timeout:g} s",
    Cause.START_UP: "never started, because memleak's own imports hung",
    Cause.INTERRUPT: "was interrupted",
    Cause.SUPERVISOR: "was stopped",
    Cause.MEMORY: "was stopped because it had nearly used up the machine's memory",
    Cause.LOST: "lost its supervisor, which was killed",
    Cause.UNKNOWN: "ended without Python's usual exit, so it was killed or called os._exit()",
}


def judge(recording: Recording, children: Sequence[Recording] = (), ending: Ending | None = None) -> Result:
    """Return the result. `ending` is for a process that may not have finished by itself."""
    plan, status, failure = recording.plan, recording.status, recording.status.failure
    if status.is_refused:
        return replace(status.facts, rank=plan.rank)
    processes = [one for one in children if one.plan.role is not Role.EVALUATION]
    mark_fatal(recording, processes, ending)
    draft, doubts = with_children(*examine(recording), processes, is_waiting=status.progress.counts_seconds)
    # While the job runs, training may yet go on and free what an evaluation has collected.
    if recording.header.is_finished or (ending and ending.cause is not Cause.NOTHING):
        for evaluation in (one for one in children if one.plan.role is Role.EVALUATION and one.steps):
            draft = with_evaluation(draft, evaluation)
    findings, notes = judge_piles(recording, draft.findings)
    draft = with_shortages(replace(draft, findings=draft.findings + findings), recording, processes)
    if plan.role.runs_by_itself and not draft.counted:
        advice = "Name a function with --step-on, or call memleak.step() in the loop."
        missing = f"{plan.step_on} was never called, so no step was seen."
        if plan.is_attached:
            advice = "An idle process cannot be judged. Attach again while it is busy, or for longer."
        doubts = [missing if plan.step_on else f"No optimizer step or forward call was seen. {advice}"]
    elif draft.counted:
        notes.append(routine_notes.COUNTED.format(draft.counted))
    if fault := _fault_of(recording, ending):
        doubts = [f"The rest of the run was not measured, because {fault}."]
    ending = None if recording.header.is_finished else ending
    if ending and ending.cause is Cause.NOTHING:
        notes.append("The job is still running. This is the verdict on its steps so far.")

    subject = plan.subject if plan.rank is None else f"Rank {plan.rank}"
    event = failure.description if failure else ending and describe_ending(ending, plan)
    workers = [one for one in processes if one.plan.role is Role.TRAINER] or [recording]
    if (
        not failure
        and ending
        and _is_terminated(ending)
        and all(one.status.progress.serves for one in workers)
    ):
        event = None  # that is how a server ends
    is_late = status.stop not in (None, Stop.FAILED)
    if event and is_late:
        notes.append(f"{subject} {event} after the verdict was reached, so the diagnosis may be incomplete.")
    draft = replace(draft, notes=draft.notes + notes)
    if event and not is_late:
        return _broken_off(draft, f"{subject} {event} ({_when(recording)}).", recording, ending)
    if draft.findings:
        return decide(replace(draft, notes=draft.notes + doubts))
    return decide(draft, doubt=" ".join(doubts))


def _is_terminated(ending: Ending) -> bool:
    return ending.cause is Cause.ITSELF and ending.exit_code in (-signal.SIGTERM, 128 + signal.SIGTERM)


def unjudged(plan: Plan, recording: Recording | None, fault: str | None) -> Result:
    """Return the figures that there are, where a fault of memleak's leaves no verdict."""
    draft = replace(plan.draft, rank=plan.rank)
    if recording:
        failure = recording.status.failure
        draft = replace(
            recording.status.facts, rank=plan.rank, traceback=failure.traceback if failure else None
        )
        draft = replace(draft, steps=recording.steps, metrics=recording.metrics, series=recording.series)
    return decide(draft, error=f"There is no verdict, because {fault}.", findings_stand=False)


def _fault_of(recording: Recording, ending: Ending | None) -> str | None:
    """Return the fault of memleak's own that ended the measuring, if one did."""
    unsaid = (
        "memleak could not write to its temporary files" if recording.header.is_paused == BROKEN_OFF else None
    )
    return (ending and ending.fault) or recording.status.fault or unsaid


def _broken_off(draft: Result, reason: str, recording: Recording, ending: Ending | None) -> Result:
    """Findings are the verdict where the workload was killed or ran out of memory. Else its fault is."""
    if failure := recording.status.failure:
        draft = replace(draft, traceback=failure.traceback)
        if not (failure.is_out_of_memory or draft.has_run_out):
            notes = [*draft.notes, *(f"Until then: {finding.message}" for finding in draft.findings)]
            draft = replace(draft, findings=[], notes=notes + _advice(failure, recording))
        return decide(draft, error=reason)
    assert ending is not None
    lines = [f'  File "{file}", line {line}, in {name}' for file, line, name in reversed(ending.stack)]
    traceback = "\n".join(["Traceback (most recent call last):", *lines]) if lines else None
    draft = replace(draft, traceback=traceback, values=None if draft.emulated else draft.values)
    was_killed = ending.exit_code < 0 or ending.cause in (Cause.MEMORY, Cause.LOST, Cause.UNKNOWN)
    return decide(draft, error=reason, findings_stand=was_killed or draft.has_run_out)


def _advice(failure: Failure, recording: Recording) -> list[str]:
    advice = []
    is_importing = recording.header.step == UNSET and not recording.plan.role.runs_by_itself
    if is_importing and (failure.is_exit or failure.lacks_gpu):
        advice.append(
            "The file was imported, to find its workloads. To measure a script, use `memleak watch`."
        )
    if failure.lacks_gpu and not recording.status.facts.emulated:
        advice.append(
            "torch finds no GPU. To emulate one, put an option such as `--gpu t4` before the target."
        )
    return advice


def _when(recording: Recording) -> str:
    step = recording.header.step
    if step == UNSET and not recording.plan.role.runs_by_itself:
        return "while it was imported"
    if recording.status.progress.counts_seconds:
        return f"after {recording.status.progress.seconds:,.0f} s, before any other kind of step"
    return "during set-up or warm-up" if step < 0 else f"in step {step + 1}"


def describe_ending(ending: Ending, plan: Plan) -> str | None:
    """Return what befell the process as a clause, or None if nothing did."""
    code = ending.exit_code
    if ending.cause is not Cause.ITSELF:
        return _EVENTS.get(ending.cause, "").format(timeout=plan.settings.timeout) or None
    if code >= 0 and plan.is_command:
        return f"ended with exit code {code}" if code else None
    if code >= 0:
        return f"ended its process with exit code {code}" if code or not plan.role.runs_by_itself else None
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    if code == -signal.SIGKILL:
        return f"was killed by {name}, which is how the system ends a process when memory runs out"
    return f"crashed with {name} ({signal.strsignal(-code)})" if -code in _CRASHES else f"was ended by {name}"
