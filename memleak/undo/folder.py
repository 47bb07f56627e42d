"""The files of an undo log, in a hidden folder of the project. What is set aside ends up there too."""

import fcntl
import itertools
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from memleak.model.results import Result
from memleak.render.wording import set_aside_in
from memleak.system.text import printable
from memleak.undo.history import History
from memleak.undo.restore import Restorer

HEARTBEAT_SECONDS = 1
_DYING_SECONDS = (
    2 * HEARTBEAT_SECONDS
)  # after the last heartbeat, in which a killed run may still have written
_MOST_NAMED = 3


@dataclass(frozen=True)
class Undone:
    """What undoing a run came to."""

    set_aside: str | None = None
    restored: int = 0
    notes: list[str] = field(default_factory=list)
    has_changes: bool = False  # other than new folders

    @property
    def lines(self) -> list[str]:
        """What to print where there is no report."""
        return [*([set_aside_in(self.set_aside)] if self.set_aside else []), *map(printable, self.notes)]

    def label(self, result: Result) -> Result:
        return replace(
            result, set_aside=self.set_aside or result.set_aside, notes=[*result.notes, *self.notes]
        )


class LogFolder:
    """The files of a log, whether its command still runs or not."""

    def __init__(self, folder: Path, project: Path) -> None:
        self.folder, self.path, self.project = folder, folder / "log", project
        self.restorer: Restorer | None = None  # of the last run that was undone

    @property
    def identity(self) -> bytes:
        """The records have absolute paths, so they mean nothing in a copy of the folder."""
        return b"%d %s" % (self.path.stat().st_ino, os.fsencode(self.path))

    @property
    def is_inexact(self) -> bool:
        return (self.path / "inexact").read_bytes() == b"1"

    def settle(self, ended: float, *, only_weights: bool = False) -> tuple[Undone, bool]:
        """Undo the records if the run was not exact. Return too whether the log is done with, and emptied."""
        began = (self.path / "began").stat().st_mtime
        history, undone = History.read(self.path / "records", began, ended), Undone()
        if self.is_inexact:
            aside = next(one for n in itertools.count(1) if not (one := self.folder / f"run-{n}").exists())
            restorer = self.restorer = Restorer(history, self.project, aside)
            restorer.restore(only_weights=only_weights)
            shown = self.set_aside if aside.exists() else None
            undone = Undone(shown, len(restorer.restored), list(self._notes(restorer)), restorer.has_changes)
            if restorer.failures:
                return undone, False
        for store in {backup.parent for backup in history.backups} | {self.path / "originals"}:
            shutil.rmtree(store, ignore_errors=True)
        self.empty()
        return undone, True

    def recover(self) -> list[str]:
        """Settle it if its command is gone, and return what there is to say."""
        identity = self.path / "identity"
        with (self.path / "lock").open("r+b") as lock:
            if not (identity.stat().st_uid == os.getuid() and identity.stat().st_size and is_unused(lock)):
                return []
            if identity.read_bytes() != self.identity:
                cure = "Start memleak where it ran, or delete it."
                return [f"{self.folder.name} is from a killed run, but was copied or moved since. {cure}"]
            undone, is_done = self.settle(os.fstat(lock.fileno()).st_mtime + _DYING_SECONDS)
            if is_done:
                self.remove()
        news = "An earlier run here was killed. The files that it changed have now been put back."
        return [news] * bool(undone.restored or undone.set_aside) + undone.lines

    @property
    def set_aside(self) -> str | None:
        """The folder as reports name it, once anything is in it."""
        return self._shown(self.folder) if any(self.folder.glob("run-*")) else None

    def empty(self) -> None:
        for name in ("records", "slots", "began"):
            (self.path / name).write_bytes(b"")
        (self.path / "originals").mkdir(exist_ok=True)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        if not self.set_aside:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _shown(self, path: Path) -> str:
        return str(path.relative_to(self.project) if path.is_relative_to(self.project) else path)

    def _notes(self, restorer: Restorer) -> Iterator[str]:
        for path, original in list(restorer.left.items())[:_MOST_NAMED]:
            where = f" Its earlier version is {self._shown(original)}." if original else ""
            yield f"{self._shown(path)} was not put back, because another process wrote to it too.{where}"
        if (more := len(restorer.left) - _MOST_NAMED) > 0:
            yield f"The same applies to {more:,} more files."
        if stayed := restorer.stayed:
            example = self._shown(stayed[0])
            yield f"{len(stayed):,} files could not be set aside, and were renamed, as in {example}."
        for path, cause in list(restorer.failures.items())[:_MOST_NAMED]:
            yield f"{self._shown(path)} could not be put back: {cause}."
        if restorer.failures:
            yield f"Keep {self._shown(self.folder)}. memleak tries again when it next starts in this folder."


def is_unused(lock: IO[bytes]) -> bool:
    """Say whether no other command holds a log. If so, the caller now holds it alone."""
    try:
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # no locks here
        return time.time() - os.fstat(lock.fileno()).st_mtime > 30 * HEARTBEAT_SECONDS
    return True
