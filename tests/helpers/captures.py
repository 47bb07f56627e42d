"""Captures with made-up series."""

from memleak.capture.file import Capture
from memleak.capture.records import Plan, Progress, Role, Status
from memleak.model.results import UNDECIDED, Result
from memleak.settings import Settings

OF_A_DEVICE = ("tensor", "blocks", "generations", "turnover", "oldest", "carried", "peak")


def capture_of(steps, *, path=None, settings=None, role=Role.WORKLOAD, status=None, **series):
    """Each series is a function of the step. Tensor bytes are flat unless they are given."""
    facts = Result("job", UNDECIDED, device="cpu", counted="steps" if role.runs_by_itself else None)
    plan = Plan("job", settings or Settings(), role=role)
    capture = Capture(
        plan, Status(facts, progress=Progress(taken=max(0, steps), seconds=1), **status or {}), path
    )
    for name, value in ({"tensor": lambda step: 0} | series).items():
        column = capture.column(name, "cpu" if name in OF_A_DEVICE else "host", 4096)
        for step in range(steps + 1):
            column.add(step, value(step))
    capture.beat(steps)
    capture.publish()
    return capture


def recording_of(steps, **options):
    return capture_of(steps, **options).recording()
