"""Reads the records of log.h: what was there before, and which files are the program's own."""

import enum
import os
import stat
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Event(enum.Enum):
    """What a record says. log.h has the same list, and explains each."""

    FOUND = b"F"
    BEFORE = b"B"
    FOLDER = b"D"
    MADE = b"M"
    PLACED = b"P"
    REMOVED = b"R"
    OPENED = b"O"
    CLOSED = b"C"
    APPENDED = b"A"
    UNCOUNTED = b"U"
    UNSEEN = b"S"


Inode = tuple[
    int, int, int
]  # a device, a number, and how often the program has used that number for a new file


class File(NamedTuple):
    """A file, link or folder at one moment."""

    inode: Inode
    mode: int
    links: int
    size: int
    modified: int  # in nanoseconds

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def version(self) -> tuple[int, int]:
        return self.size, self.modified


@dataclass
class Original:
    """What a path had before the program replaced, renamed or deleted it."""

    file: File
    backups: list[Path]  # the first that exists counts


@dataclass
class Contents:
    """A file before the program changed it in place."""

    file: File
    path: Path
    copy: Path | None  # None if it was only appended to
    appended: int = 0
    is_counted: bool = True  # all of the program's appends are in `appended`


def _records(data: bytes) -> Iterator[tuple[Event, File, Path | None, Path | None]]:
    fields = iter(data.split(b"\0")[:-1])
    for head, *paths in zip(fields, fields, fields, strict=False):  # a crash may have cut the last short
        event, device, number, *rest = head.split()
        path, backup = (Path(os.fsdecode(one)) if one else None for one in paths)
        yield Event(event), File((int(device), int(number), 0), *map(int, rest)), path, backup


@dataclass
class History:
    """What a run did to files. Anything that changed after it had `ended` is another process's doing."""

    began: float
    ended: float
    originals: dict[Path, Original] = field(default_factory=dict)
    contents: dict[Inode, Contents] = field(default_factory=dict)
    folders: dict[Path, File] = field(default_factory=dict)  # before their first change
    placed: dict[Path, set[Inode]] = field(default_factory=lambda: defaultdict(set))  # by the program
    removed: set[Path] = field(default_factory=set)
    backups: set[Path] = field(default_factory=set)
    _made: set[Inode] = field(default_factory=set)
    _versions: dict[Inode, tuple[int, int] | None] = field(default_factory=dict)  # None while it is open
    _uses: Counter[tuple[int, int]] = field(default_factory=Counter)
    _unseen: set[Path] = field(default_factory=set)
    _devices: dict[Path, int] = field(default_factory=dict)  # by folder; their numbers change on a restart

    @classmethod
    def read(cls, records: Path, began: float, ended: float) -> "History":
        history = cls(began, ended)
        for record in _records(records.read_bytes()):
            history._add(*record)
        history._find_unseen_renames()
        return history

    def _add(self, event: Event, file: File, path: Path | None, backup: Path | None) -> None:
        self._uses[file.inode[:2]] += event is Event.MADE
        file = file._replace(inode=self._current(*file.inode[:2]))
        inode, contents = file.inode, self.contents.get(file.inode)
        self.backups.update(filter(None, [backup]))
        if event in (Event.OPENED, Event.CLOSED):
            self._versions[inode] = file.version if event is Event.CLOSED else None
        elif event is Event.APPENDED and contents:
            contents.appended += file.size
        elif event is Event.UNCOUNTED and contents:
            contents.is_counted = False
        if path is None:
            return
        if not file.is_folder or event in (Event.FOLDER, Event.UNSEEN):
            self._devices[path if file.is_folder else path.parent] = inode[0]
        if event is Event.FOUND:
            self._found(path, file, backup)
        elif event is Event.BEFORE:
            self._before(path, file, backup)
        elif event is Event.FOLDER and inode not in self.placed.get(path, ()):
            self.folders.setdefault(path, file)
        elif event is Event.MADE:
            self.placed[path].add(inode)
            self._made.update(() if file.is_folder else [inode])
            self._versions[inode] = None
        elif event is Event.PLACED:
            self.placed[path].add(inode)
            self._versions.setdefault(inode, file.version)
        elif event is Event.REMOVED:
            self.removed.add(path)
            if file.links == 1 and not file.is_folder and inode in self._made:  # its number is free again
                self._made.remove(inode)
                self.placed[path].discard(inode)
        elif event is Event.UNSEEN:
            self._unseen.add(path)

    def _current(self, device: int, number: int) -> Inode:
        return device, number, self._uses[device, number]

    def _found(self, path: Path, file: File, backup: Path | None) -> None:
        """What another process has put there meanwhile takes the original's place."""
        original = self.originals.get(path)
        if not (original and original.file.inode == file.inode):
            if self.is_programs(path, file):
                return
            original = self.originals[path] = Original(file, [])
            self._made.discard(file.inode)
        original.backups.extend(filter(None, [backup]))

    def _before(self, path: Path, file: File, copy: Path | None) -> None:
        inode, contents = file.inode, self.contents.get(file.inode)
        if contents and self.is_as_left(file):
            contents.copy = contents.copy or copy
        elif not (inode in self._made and self.is_as_left(file)):
            self.contents[inode] = Contents(file, path, copy)
            if inode in self._made:  # another process has written to it, so it is no longer the program's
                self._made.remove(inode)
                self.placed[path].discard(inode)
        self._versions[inode] = None

    def _find_unseen_renames(self) -> None:
        for folder in filter(os.path.isdir, self._unseen):
            for path in folder.iterdir():
                if (file := self.look_at(path)) and file.inode in self._made:
                    self.placed[path].add(file.inode)

    def look_at(self, path: Path) -> File | None:
        """Return what a path has now."""
        try:
            now = path.lstat()
        except OSError:
            return None
        if os.path.realpath(path.parent) != str(path.parent):  # a link has taken the place of its folder
            return None
        inode = self._current(self._devices.get(path.parent, now.st_dev), now.st_ino)
        return File(inode, now.st_mode, now.st_nlink, now.st_size, now.st_mtime_ns)

    def is_open(self, file: File) -> bool:
        """Say whether no close was seen that left a file without a writer."""
        return self._versions.get(file.inode) is None

    def is_as_left(self, file: File) -> bool:
        """Say whether no other process has written to a file since the program last did."""
        version = self._versions.get(file.inode)
        return file.version == version if version else file.modified <= 1e9 * self.ended

    def is_programs(self, path: Path, file: File) -> bool:
        """Say whether the program has put this here, and no other process has changed it."""
        is_placed = file.inode in self._made or file.inode in self.placed.get(path, ())
        return is_placed and (file.is_folder or self.is_as_left(file))
