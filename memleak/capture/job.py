"""The variable through which a process learns that it is to be measured, and how."""

import base64
import os
import pickle
import zlib
from dataclasses import dataclass, field

from memleak.capture.folder import Folder
from memleak.capture.records import Plan
from memleak.system.tasks import Task

JOB = "MEMLEAK_JOB"


@dataclass(frozen=True)
class Job:
    """What a process passes on to all that it starts."""

    plan: Plan
    folder: Folder  # of the rank that the supervisor started. Each program gets one inside it
    parent: Folder | None = None  # of the nearest ancestor that is measured
    has_programs: bool = True  # or whatever that ancestor starts is a child of it
    user_files: frozenset[str] = frozenset()
    preparation: Task | None = None  # that each program calls with its plan, before it is measured
    host: str = field(default_factory=lambda: os.uname().nodename)

    def export(self) -> None:
        os.environ[JOB] = base64.b64encode(zlib.compress(pickle.dumps(self))).decode()


def inherited_job() -> Job | None:
    """A launcher may copy the variable to another machine, where the supervisor is out of reach."""
    job: Job = pickle.loads(zlib.decompress(base64.b64decode(os.environ[JOB])))
    return job if job.host == os.uname().nodename else None
