"""Captures with made-up series."""

from memleak.capture.file import Capture
from memleak.capture.records import Plan, Status
from memleak.model.results import UNDECIDED, Result
from memleak.settings import Settings


def capture_of(steps, *, path=None, settings=None, is_script=False, status=None, **series):
    """Each series is a function of the step. Tensor bytes are flat unless they are given."""
    facts = Result("job", UNDECIDED, device="cpu", counted="steps" if is_script else None)
    plan = Plan("job", settings or Settings(), is_script=is_script)
    capture = Capture(plan, Status(facts, **{"taken": steps, "seconds": 1} | (status or {})), path)
    for name, value in ({"tensor": lambda step: 0} | series).items():
        column = capture.column(name, "cpu" if name in ("tensor", "blocks") else "host", 4096)
        for step in range(steps + 1):
            column.add(step, value(step))
    capture.beat(steps)
    capture.publish()
    return capture


def recording_of(steps, **options):
    return capture_of(steps, **options).recording()
