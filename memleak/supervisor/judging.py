"""Gets the outcomes of a job that has ended, whatever has gone wrong in memleak itself."""

import contextlib
import signal
from collections.abc import Sequence
from dataclasses import replace

from memleak.analysis.programs import Process, reported
from memleak.analysis.ranks import Outcome, outcome_of
from memleak.analysis.review import log
from memleak.analysis.verdict import unjudged
from memleak.capture.folder import Folder
from memleak.capture.records import Cause, Ending, Plan
from memleak.supervisor.tree import Root, Tree
from memleak.system.faults import describe_fault


def judge_folder(folder: Folder, ending: Ending) -> Process:
    recording, children = folder.read_captures()
    log(recording, f"the process was ended by: {ending.cause.value}")
    outcome = outcome_of(recording, children, replace(ending, stack=ending.stack or folder.last_stack()))
    result = replace(outcome.result, history=folder.read_history())
    return Process(replace(outcome, result=result), recording, folder.path.name)


def judge_ended(
    plans: Sequence[Plan], roots: Sequence[Root], endings: Sequence[Ending], signals: Sequence[int] = ()
) -> list[Outcome]:
    """There are no `roots` if a fault came before the start. `signals` are those that memleak passed on."""
    if not roots:
        return [
            Outcome(unjudged(plan, None, one.fault), one) for plan, one in zip(plans, endings, strict=True)
        ]
    trees: list[tuple[Tree, Ending]] = list(zip(roots, endings, strict=True))
    for root, ending in zip(roots, endings, strict=True):
        trees += [(one, _ending_of(one, root, ending, signals)) for one in root.programs]
    try:
        return reported([_judge(tree, ending) for tree, ending in trees])
    finally:
        for tree, ending in trees:
            # This only serves a later `memleak report`, so a full disk must not cost the report of now.
            with contextlib.suppress(Exception):
                tree.folder.write_ending(replace(ending, stack=ending.stack or tree.folder.last_stack()))
        for root in roots:
            root.lock.close()


def _judge(tree: Tree, ending: Ending) -> Process:
    try:
        return judge_folder(tree.folder, ending)
    except Exception as error:
        recording = None
        with contextlib.suppress(Exception):
            recording = tree.main.read()
        result = unjudged(tree.main.recording.plan, recording, describe_fault(error))
        return Process(Outcome(result, ending), tree.main.recording, tree.folder.path.name)


def _ending_of(program: Tree, root: Root, job: Ending, signals: Sequence[int]) -> Ending:
    """Only its parent has seen a program's exit code, so the rest must tell."""
    if program.main.header.pid == root.main.header.pid:  # the command has become it
        return job
    ending = replace(job, time=program.ended_at or job.time, exit_code=0, stack=[])
    if program.ended_at is None:
        return replace(ending, cause=Cause.NOTHING) if job.cause is Cause.ITSELF else ending
    # A shell reports the signal that has ended a command as 128 more than its number.
    number = -job.exit_code if job.exit_code < 0 else job.exit_code - 128
    told = [program.folder.crash_signal(), program.may_be_killed and signal.SIGKILL, *signals[-1:]]
    number = next(filter(None, told), number if 0 < number < signal.NSIG else 0)
    if number == signal.SIGINT:  # on which a launcher may kill it before it has reported
        return replace(ending, cause=Cause.OPERATOR)
    if number:
        return replace(ending, cause=Cause.ITSELF, exit_code=-number)
    return replace(ending, cause=Cause.UNKNOWN if job.has_job_failed else Cause.ITSELF)
