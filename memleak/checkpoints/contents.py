"""What a reader finds in a checkpoint, whatever its format."""

import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from memleak.checkpoints.streams import Window, open_record

ROOT_KEY = "(root)"


class View(NamedTuple):
    """Where a tensor's elements lie in its storage. The offset and strides count elements."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


@dataclass(eq=False, slots=True)
class SavedTensor:
    key: str
    dtype: str
    view: View


@dataclass(eq=False, slots=True)
class Storage:
    """Bytes stored in one piece, and the tensors that view them."""

    name: str
    dtype: str
    itemsize: int
    nbytes: int
    tensors: list[SavedTensor] = field(default_factory=list)
    held_by: str | None = None  # a key that holds the storage itself, and so reaches all of it
    path: Path = Path()
    start: int = 0  # of the data in the file, or of the zip archive that holds `record`
    record: zipfile.ZipInfo | None = None
    counts: list[int] = field(default_factory=list)  # each time that the pickle gives its length

    @property
    def key(self) -> str:
        return self.held_by or (self.tensors[0].key if self.tensors else "(no tensor)")

    def open(self, file: IO[bytes]) -> IO[bytes]:
        if self.record is None:
            return Window(file, self.start, self.nbytes).buffered()
        return open_record(Window(file, self.start), self.record)


class Array(NamedTuple):
    """A NumPy array, which lies inside the pickle."""

    key: str
    stored_bytes: int


@dataclass
class Contents:
    """The contents of one file, or of all files of a sharded checkpoint."""

    format: str
    file_bytes: int = 0
    storages: list[Storage] = field(default_factory=list)
    arrays: list[Array] = field(default_factory=list)
    pickle_bytes: int = 0
    partitions: int = 0  # how many ZeRO ranks the file says that there are
    notes: list[str] = field(default_factory=list)

    def add(self, other: "Contents") -> None:
        self.file_bytes += other.file_bytes
        self.storages += other.storages
        self.arrays += other.arrays
        self.pickle_bytes += other.pickle_bytes
        self.partitions = max(self.partitions, other.partitions)
        self.notes += other.notes

    def rekey(self, prefix: str) -> None:
        """Put every key below `prefix`."""

        def below(key: str) -> str:
            return prefix if key == ROOT_KEY else f"{prefix}.{key}"

        for storage in self.storages:
            storage.held_by = storage.held_by and below(storage.held_by)
            for tensor in storage.tensors:
                tensor.key = below(tensor.key)
        self.arrays = [array._replace(key=below(array.key)) for array in self.arrays]
