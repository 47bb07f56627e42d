"""Settles the logs that killed commands left. Every command starts with it, so it imports little."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from memleak.system.native.cache import cache_folder

PREFIX = ".memleak-"


def home_for_read_only(project: Path) -> Path:
    return cache_folder().absolute() / "projects" / hashlib.sha256(os.fsencode(project)).hexdigest()[:16]


def recover() -> Iterator[str]:
    """Put back the files of such commands in the working folder, and yield what there is to say."""
    if (
        "MEMLEAK_UNDO_LOG" in os.environ
    ):  # under `memleak emulate`, which must not take back memleak's own work
        from memleak.undo.library import log_this_process

        log_this_process(None)
    with contextlib.suppress(FileNotFoundError):  # the working folder was deleted
        project = Path.cwd().resolve()
        logs = [log for home in (project, home_for_read_only(project)) for log in home.glob(f"{PREFIX}*/log")]
        # The latest first, so that each finds the files as its own run left them.
        for log in sorted(logs, reverse=True):
            from memleak.undo.folder import LogFolder

            with contextlib.suppress(
                FileNotFoundError, PermissionError
            ):  # it has just ended, or is another user's
                yield from LogFolder(log.parent, project).recover()
