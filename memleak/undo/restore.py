"""Moves aside what a program wrote, and puts the originals back. It can be repeated after a crash."""

import contextlib
import errno
import functools
import itertools
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import psutil

from memleak.system.files import replacing
from memleak.undo.history import Contents, File, History, Original
from memleak.undo.weights import may_hold_weights

_OUTSIDE = "outside"  # has the files from beyond the project, under their whole paths
_EARLIER = "originals"  # has the originals whose place another process has taken
_CHUNK_BYTES = 1024**2


class Restorer:
    """Undoes one history. What it sets aside goes below `aside`, by its path in the `project`."""

    def __init__(self, history: History, project: Path, aside: Path) -> None:
        self._history, self._project, self._aside = history, project, aside
        self.restored: set[Path] = set()
        self.left: dict[Path, Path | None] = {}  # what another process also wrote, and where its original is
        self.stayed: list[Path] = []  # what could only be hidden where it was
        self.failures: dict[Path, str] = {}
        self._own = {path: file for path in history.placed if (file := self._new_file_at(path))}
        # Decided first, since moving and restoring change the files' times.
        self._homes = {one.file.inode: path for path, one in history.originals.items()}
        self._changed = [one for one in history.contents.values() if self._is_changed(one)]
        self.has_changes = bool(history.originals or history.contents) or any(
            map(self._counts, history.placed)
        )

    def _counts(self, new: Path) -> bool:
        """Say whether another run could trip over it. A temporary file has a name of its own."""
        if new in self._own:
            return not self._own[new].is_folder
        is_temporary = new.is_relative_to(os.path.realpath(tempfile.gettempdir()))
        return new.is_relative_to(self._project) or not is_temporary

    def _new_file_at(self, path: Path) -> File | None:
        file, original = self._history.look_at(path), self._history.originals.get(path)
        if not file or (
            original and (file.inode == original.file.inode or _are_folders(file, original.file))
        ):
            return None
        return file if self._history.is_programs(path, file) else None

    def restore(self, *, only_weights: bool = False) -> None:
        """With `only_weights`, changes to other files stand."""
        history = self._history
        if only_weights:
            history.originals = {
                path: one for path, one in history.originals.items() if _had_weights(path, one)
            }
            self._changed = [one for one in self._changed if may_hold_weights(one.path)]
        for path in sorted(self._unwanted(), reverse=True):  # so a folder comes after what is in it
            with self._noting_failure(path):
                self._take_away(path)
        for path, original in sorted(history.originals.items()):
            with self._noting_failure(path):
                self._put_back(path, original)
        for contents in self._changed:
            with self._noting_failure(path := self._homes.get(contents.file.inode, contents.path)):
                self._put_back_contents(path, contents)
        for path, folder in history.folders.items():
            with contextlib.suppress(OSError):  # it is gone, or someone else's
                self._put_back_times(path, folder)

    def clear(self) -> None:
        """Call after `restore`, to set aside the logs and the like that it has left."""
        for path in sorted(self._own.keys() - self._history.originals.keys(), reverse=True):
            if self._new_file_at(path):
                with self._noting_failure(path):
                    self._take_away(path)

    @contextlib.contextmanager
    def _noting_failure(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failures.setdefault(path, error.strerror or str(error))

    def _unwanted(self) -> set[Path]:
        """Return those of the program's files and folders that must go. The rest are logs and the like."""
        own, originals = self._own, self._history.originals
        causes = {
            path
            for path, file in own.items()
            if file.inode in self._homes or may_hold_weights(path, self._project)
        }
        tops = {next((one for one in reversed(path.parents) if one in own), path) for path in causes}
        tops |= own.keys() & originals.keys()
        tops |= set(filter(self._is_database_log, own))
        unwanted = {path for path in own if not tops.isdisjoint([path, *path.parents])}
        return unwanted | {
            path for path in own if path.is_symlink() and Path(os.path.realpath(path)) in unwanted
        }

    def _is_database_log(self, path: Path) -> bool:
        """SQLite would play it into the original. A database that stays as it is needs its log, though."""
        name, _, ending = str(path).rpartition("-")
        is_of_original = Path(name) not in self._own and Path(name) not in self.left and os.path.isfile(name)
        return ending in ("wal", "shm", "journal") and is_of_original and path not in self._open_elsewhere

    def _place_for(self, path: Path, below: str = "") -> Path:
        is_inside = path.is_relative_to(self._project)
        inner = path.relative_to(self._project) if is_inside else Path(_OUTSIDE, *path.parts[1:])
        place = self._aside
        for part in (*filter(None, [below]), *inner.parts[:-1]):  # one name may have been a file and a folder
            place = _first(place / part, lambda one: not one.is_symlink() and not one.is_file())
        place.mkdir(parents=True, exist_ok=True)
        return _first(place / inner.name, lambda one: not os.path.lexists(one))

    def _take_away(self, path: Path) -> None:
        if self._own[path].is_folder:
            if not any(path.iterdir()):  # or another process has files there
                path.rmdir()
            return
        try:
            _move(path, self._place_for(path))
        except OSError:  # the project's disk is full, and the original must come back all the same
            self.stayed.append(path.rename(path.with_name(f".{path.name}.set-aside")))

    def _put_back(self, path: Path, original: Original) -> None:
        history, now = self._history, self._history.look_at(path)
        backup = next(filter(os.path.lexists, original.backups), None)
        is_programs_doing = path in history.removed or path in history.placed
        if not is_programs_doing or path in self.failures or (now and now.inode == original.file.inode):
            return
        if original.file.is_folder and not now:
            path.mkdir(parents=True)
            self.restored.add(path)
        elif backup and now:
            _move(backup, place := self._place_for(path, _EARLIER))
            self.left[path] = place
        elif backup:
            path.parent.mkdir(parents=True, exist_ok=True)
            _move(backup, path)
            self.restored.add(path)

    def _is_changed(self, contents: Contents) -> bool:
        """Say whether the program's change is still to be taken back. That of another process is noted."""
        history, before = self._history, contents.file
        path = self._homes.get(before.inode, contents.path)
        now = history.look_at(path)
        if is_backup := before.inode in self._homes and not (now and now.inode == before.inode):
            now = next(filter(None, map(history.look_at, history.originals[path].backups)), None)
        if now is None or (now.version, now.mode) == (before.version, before.mode):
            return False
        has_other_lines = (
            not contents.copy and contents.is_counted and contents.appended < now.size - before.size
        )
        is_as_left = now.inode == before.inode and history.is_as_left(now)
        is_shared = has_other_lines or (
            contents.copy and history.is_open(now) and path in self._open_elsewhere
        )
        if (is_backup or is_as_left) and not is_shared:
            return True
        self.left[contents.path] = None
        if contents.copy and contents.copy.exists():
            with self._noting_failure(contents.path):
                _move(contents.copy, place := self._place_for(contents.path, _EARLIER))
                self.left[contents.path] = place
        return False

    @functools.cached_property
    def _open_elsewhere(self) -> set[Path]:
        """The files that other programs have open for writing, as a tracking server has its database."""
        own, paths = {psutil.Process(), *psutil.Process().children(recursive=True)}, set[Path]()
        for process in set(psutil.process_iter()) - own:
            with contextlib.suppress(psutil.Error, OSError):
                paths.update(Path(file.path) for file in process.open_files() if file.mode != "r")
        return paths

    def _put_back_contents(self, path: Path, contents: Contents) -> None:
        """This is done in place, so that the file's other names and its readers get the original too."""
        before = contents.file
        if path in self.failures or (path := self.left.get(path) or path).is_symlink():
            return
        if contents.copy or path.stat().st_size != before.size:
            with contextlib.suppress(
                PermissionError
            ):  # another user's, which the program could write as it is
                path.chmod(stat.S_IMODE(before.mode) | stat.S_IRUSR | stat.S_IWUSR)
            with path.open("r+b") as file:
                with replacing(self._place_for(path), is_durable=False) as temporary:
                    _copy_with_holes(file, temporary, start=0 if contents.copy else before.size)
                if contents.copy:
                    file.seek(0)
                    with contents.copy.open("rb") as copy:
                        shutil.copyfileobj(copy, file)
                file.truncate(before.size)
        with contextlib.suppress(PermissionError):
            _set_mode_and_time(path, before)
        self.restored.add(path)

    def _put_back_times(self, path: Path, folder: File) -> None:
        """A trainer may go by the times of its checkpoints' folders to find the latest."""
        path.chmod(stat.S_IMODE(folder.mode))
        with os.scandir(path) as entries:
            is_as_before = all(
                entry.stat(follow_symlinks=False).st_mtime < self._history.began for entry in entries
            )
        if is_as_before:
            _set_mode_and_time(path, folder)


def _first(path: Path, is_usable: Callable[[Path], bool]) -> Path:
    numbered = (path.with_name(f"{path.name}.{number}") for number in itertools.count(2))
    return next(filter(is_usable, itertools.chain([path], numbered)))


def _are_folders(*files: File) -> bool:
    return all(file.is_folder for file in files)


def _had_weights(path: Path, original: Original) -> bool:
    return original.file.is_folder or any(map(may_hold_weights, [path, *original.backups]))


def _set_mode_and_time(path: Path, file: File) -> None:
    path.chmod(stat.S_IMODE(file.mode))
    os.utime(path, ns=(path.stat().st_atime_ns, file.modified))


def _move(source: Path, target: Path) -> None:
    """Between disks, the target appears whole or not at all."""
    try:
        source.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        if source.is_symlink():
            target.symlink_to(source.readlink())
        else:
            with source.open("rb") as file, replacing(target, is_durable=False) as temporary:
                _copy_with_holes(file, temporary)
                shutil.copystat(source, temporary)
        source.unlink()


def _copy_with_holes(source: BinaryIO, target: Path, start: int = 0) -> None:
    """An emulated run's checkpoint is mostly holes, and written out it may be larger than the disk."""
    size = source.seek(0, os.SEEK_END)
    with target.open("wb") as written:
        for begin, end in _stretches_of_data(source, start, size):
            source.seek(begin)
            written.seek(begin - start)
            for offset in range(begin, end, _CHUNK_BYTES):
                written.write(source.read(min(_CHUNK_BYTES, end - offset)))
        written.truncate(max(size - start, 0))


def _stretches_of_data(file: BinaryIO, offset: int, size: int) -> Iterator[tuple[int, int]]:
    while offset < size:
        try:
            begin = file.seek(offset, os.SEEK_DATA)
            end = file.seek(begin, os.SEEK_HOLE)
        except OSError as error:
            if error.errno == errno.ENXIO:  # only a hole is left
                return
            begin, end = offset, size  # the file system cannot tell
        yield begin, end
        offset = end
