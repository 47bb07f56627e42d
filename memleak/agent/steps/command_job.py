"""The task of a command's process. It becomes the command, whose Python processes arm themselves."""

import errno
import os
import signal
from collections.abc import Sequence
from pathlib import Path

from memleak.agent.supervised import open_capture, refuse
from memleak.capture.folder import Folder
from memleak.capture.job import Job
from memleak.capture.records import Plan
from memleak.system.faults import announce_fault, describe_fault
from memleak.system.ranks import quiet_flight_recorder
from memleak.system.tasks import Task


def run_command(
    plan: Plan,
    folder: Folder | None,
    words: Sequence[str],
    preparation: Task | None,
    home: Path | None = None,
) -> None:
    """Each program calls `preparation` with its plan. Without a `folder`, the command runs unmeasured."""
    capture = None
    try:
        if folder:
            capture = open_capture(plan, folder)
            Job(plan, folder, preparation=preparation).export()
    except Exception as fault:
        announce_fault(describe_fault(fault))
    os.environ.update(quiet_flight_recorder())
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        if home:
            os.chdir(home)
        _execute(list(words))
    except OSError as error:
        problem = f"Cannot run {words[0]}: {error.strerror}."
    if capture:
        refuse(capture, problem)
    else:
        os.write(2, os.fsencode(f"memleak: {problem}\n"))
    os._exit(2)


def _execute(words: list[str]) -> None:
    try:
        os.execvp(words[0], words)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    os.execv("/bin/sh", ["sh", *words])  # as a shell does with a script that has no first line for it
