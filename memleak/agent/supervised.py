"""The start and the early end of a process that has a supervisor. Nothing here imports torch."""

from dataclasses import replace

from memleak.capture.file import Capture
from memleak.capture.folder import Folder
from memleak.capture.records import Plan, Status
from memleak.model.results import Verdict


def open_capture(plan: Plan, folder: Folder) -> Capture:
    """Return the capture of a job's main process. Each rank has a snapshot, and the first the checkpoints."""
    folder.dump_stacks_here()
    plan = replace(plan, snapshot=plan.own_snapshot, checkpoints=None if plan.rank else plan.checkpoints)
    return folder.new_capture(plan, Status(plan.draft))


def refuse(capture: Capture, reason: str, *, is_skipped: bool = False) -> None:
    """Finish the capture of a job that is skipped, or whose input is bad."""
    verdict: Verdict = "skipped" if is_skipped else "error"
    result = replace(capture.plan.draft, verdict=verdict, reason=reason, bad_input=not is_skipped)
    capture.status.facts, capture.status.is_refused = result, True
    capture.finish()
