"""Parts of a file, opened as streams of their own."""

import io
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, cast

from memleak.checkpoints.limits import MAX_PICKLE_BYTES, Unreadable, excerpt

CHUNK_BYTES = 2**20
ZIP_MAGIC = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4s22xHH")
INFLATE_ERRORS = (zlib.error, zipfile.BadZipFile, EOFError)


class Window(io.RawIOBase):
    """A range of an open file. Windows keep their own positions, so several can share one file."""

    def __init__(self, file: IO[bytes], start: int = 0, length: int | None = None) -> None:
        self.file, self.start, self._position = file, start, 0
        self.length = os.fstat(file.fileno()).st_size - start if length is None else length

    def part(self, start: int, length: int) -> "Window":
        if not 0 <= start <= start + length <= self.length:
            raise Unreadable(f"it is truncated: it has {self.length:,} bytes and needs {start + length:,}")
        return Window(self.file, self.start + start, length)

    def buffered(self) -> IO[bytes]:
        return io.BufferedReader(self.part(0, self.length))

    def read_at(self, position: int, size: int) -> bytes:
        size = min(size, self.length - position)
        if size > MAX_PICKLE_BYTES:  # a damaged length must not become an allocation
            raise Unreadable(f"its table of contents is over the limit of {MAX_PICKLE_BYTES:,} bytes")
        if size <= 0 or position < 0:
            return b""
        try:
            return os.pread(self.file.fileno(), size, self.start + position)
        except OSError as error:  # so that it cannot be taken for a failure to write
            raise Unreadable(error.strerror) from None

    def read(self, size: int = -1) -> bytes:
        data = self.read_at(self._position, self.length if size < 0 else size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.length)[whence]
        if position < 0:
            raise OSError("it points before its own start")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def open_record(archive: Window, record: zipfile.ZipInfo) -> IO[bytes]:
    """Open a zip record. `ZipFile.open` would refuse the zeroed checksums that torch can write."""
    header = archive.read_at(record.header_offset, LOCAL_HEADER.size)
    if len(header) < LOCAL_HEADER.size or not header.startswith(ZIP_MAGIC):
        raise Unreadable(f"the header of record {excerpt(record.filename)} is damaged")
    _, name_bytes, extra_bytes = LOCAL_HEADER.unpack(header)
    start = record.header_offset + LOCAL_HEADER.size + name_bytes + extra_bytes
    stored = archive.part(start, record.compress_size).buffered()
    if record.compress_type == zipfile.ZIP_STORED:
        return stored
    return cast(IO[bytes], zipfile.ZipExtFile(stored, "r", record))


def read_exactly(stream: IO[bytes], start: int, size: int) -> bytes:
    try:
        stream.seek(start)
        data = stream.read(size)
    except INFLATE_ERRORS as error:
        raise Unreadable(f"a compressed record is damaged ({excerpt(error)})") from None
    if len(data) < size:
        raise Unreadable("it is truncated: a record ends early")
    return data


def read_chunks(stream: IO[bytes], start: int, size: int) -> Iterator[bytes]:
    for position in range(start, start + size, CHUNK_BYTES):
        yield read_exactly(stream, position, min(CHUNK_BYTES, start + size - position))
