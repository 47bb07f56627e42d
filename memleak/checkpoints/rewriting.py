"""Write a checkpoint file again without its bloat, and without running its code.

Every storage keeps its name, and the pickle changes only in its offsets, strides and storage lengths.
So whatever else it holds, classes unknown here included, comes through byte for byte.
"""

import json
import pickle
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from memleak.checkpoints import safetensors_file
from memleak.checkpoints.contents import Storage
from memleak.checkpoints.footprint import Footprint
from memleak.checkpoints.formats import REFUSALS, identify
from memleak.checkpoints.gather import gather
from memleak.checkpoints.limits import Unreadable, excerpt
from memleak.checkpoints.packing import plan_blocks
from memleak.checkpoints.streams import Window, open_record, read_chunks, read_exactly
from memleak.checkpoints.torch_legacy import COUNT_BYTES, read_legacy
from memleak.checkpoints.torch_zip import read_zip, require_sound
from memleak.checkpoints.unpickler import Located, Pickle

_ALIGNMENT = 64  # what torch gives its records, for `mmap=True`
_FRAME_BYTES = 9
# It promises the exact layout of torch's own writer. Without it, torch looks each record up.
_LAYOUT_PROMISE = ".format_version"


class _Edit(NamedTuple):
    start: int
    end: int
    replacement: bytes


class _Packed(NamedTuple):
    """The new form of a storage."""

    nbytes: int
    parts: list[tuple[int, Footprint]]  # zeros to align with, then bytes of the old storage
    edits: list[_Edit]


def rewrite(source: Window, output: IO[bytes]) -> None:
    writers = {"zip": _rewrite_zip, "legacy": _rewrite_legacy, "safetensors": _rewrite_safetensors}
    if (found := identify(source)) not in writers:
        raise Unreadable(REFUSALS[found])
    writers[found](source, output)


def _pack(storage: Storage) -> _Packed:
    views = [tensor.view for tensor in storage.tensors]
    blocks = None if storage.held_by else plan_blocks(views, storage.nbytes)
    if blocks is None:
        return _Packed(storage.nbytes, [(0, Footprint(0, storage.nbytes))], [])
    nbytes, parts, moved = 0, [], {}
    for block in sorted(blocks, key=lambda block: -block.itemsize):
        padding = -nbytes % block.itemsize
        parts.append((padding, block.source))
        for old, new in block.views.items():
            moved[old] = new._replace(offset=new.offset + (nbytes + padding) // new.itemsize)
        nbytes += padding + block.source.size
    changes = [(count, nbytes // storage.itemsize) for count in storage.counts]
    for old in views:
        new = moved.get(old) or old._replace(offset=0)
        changes += zip((old.offset, *old.strides), (new.offset, *new.strides), strict=True)
    edits = [_edit(before, after, storage) for before, after in changes if before != after]
    return _Packed(nbytes, parts, edits)


def _edit(before: int, after: int, storage: Storage) -> _Edit:
    if not isinstance(before, Located) or before.shared:
        problem = "is not written in a way that can be changed without running the file's code"
        advice = "If you trust the file, load it and save memleak.compact(state)"
        raise Unreadable(f"the layout of {storage.key} {problem}. {advice}")
    # TorchScript reads a long only if it has eight bytes.
    encoded = pickle.dumps(after, 1)[:-1] if after < 2**31 else pickle.LONG1 + struct.pack("<Bq", 8, after)
    return _Edit(before.start, before.end, encoded)


def _data(stream: IO[bytes], packed: _Packed) -> Iterator[bytes]:
    for padding, part in packed.parts:
        yield bytes(padding)
        yield from gather(stream, part)


def _edited(stream: IO[bytes], length: int, saved: Pickle, edits: list[_Edit]) -> Iterator[bytes]:
    """Frames are optional and would have the wrong lengths, so they are left out."""
    position = 0
    for edit in sorted({*edits, *(_Edit(start, start + _FRAME_BYTES, b"") for start in saved.frames)}):
        yield from read_chunks(stream, position, edit.start - position)
        yield edit.replacement
        position = edit.end
    yield from read_chunks(stream, position, length - position)


def _rewrite_legacy(source: Window, output: IO[bytes]) -> None:
    legacy = read_legacy(source, locate=True)
    plans = {storage: _pack(storage) for storage in legacy.contents.storages}
    edits = [edit for packed in plans.values() for edit in packed.edits]
    output.writelines(_edited(source.buffered(), legacy.data_start, legacy.pickle, edits))
    for storage, packed in plans.items():
        output.write((packed.nbytes // storage.itemsize).to_bytes(COUNT_BYTES, "little"))
        output.writelines(_data(storage.open(source.file), packed))
    output.writelines(read_chunks(source.buffered(), legacy.data_end, source.length - legacy.data_end))


def _rewrite_zip(source: Window, output: IO[bytes]) -> None:
    archive = read_zip(source, locate=True)
    storages = {storage.record.filename: storage for storage in archive.contents.storages if storage.record}
    plans = {name: _pack(storage) for name, storage in storages.items() if storage.counts}
    alignment = _alignment(source, archive.records)
    with zipfile.ZipFile(output, "w") as written:
        for record in archive.records:
            name, size = record.filename, record.file_size
            if name.partition("/")[2] == _LAYOUT_PROMISE or (name in storages and name not in plans):
                continue
            require_sound(record, source)
            stream = open_record(source, record)
            chunks = _checked(read_chunks(stream, 0, size), record)
            if name in archive.pickles:
                for _ in chunks:  # read for the checksum alone
                    pass
                folder = name.removesuffix(".pkl") + "/"
                edits = [edit for key, plan in plans.items() if key.startswith(folder) for edit in plan.edits]
                chunks = _edited(stream, size, archive.pickles[name], edits)
            elif name in plans and plans[name].nbytes != size:
                chunks, size = _data(stream, plans[name]), plans[name].nbytes
            _write_record(written, record, size, chunks, alignment)


def _alignment(source: Window, records: list[zipfile.ZipInfo]) -> int:
    for record in records:
        if record.filename.endswith("/.storage_alignment"):
            require_sound(record, source)
            text = read_exactly(open_record(source, record), 0, min(record.file_size, 16))
            if text.isdigit() and 0 < int(text) <= 2**15:
                return int(text)
    return _ALIGNMENT


def _checked(chunks: Iterable[bytes], record: zipfile.ZipInfo) -> Iterator[bytes]:
    """The output gets fresh checksums, which must not vouch for data that was already damaged."""
    checksum = 0
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
        yield chunk
    if record.CRC not in (0, checksum):
        raise Unreadable(f"record {excerpt(record.filename)} is damaged: its checksum is wrong")


def _write_record(
    archive: zipfile.ZipFile, old: zipfile.ZipInfo, size: int, chunks: Iterable[bytes], alignment: int
) -> None:
    record = zipfile.ZipInfo(old.filename)
    record.compress_type, record.CRC = old.compress_type, 0
    is_large = size > 2**30
    assert archive.fp is not None
    padding = -(archive.fp.tell() + len(record.FileHeader(is_large)) + 4) % alignment
    record.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
    with archive.open(record, "w", force_zip64=is_large) as stream:
        stream.writelines(chunks)
    record.extra = b""  # the directory needs no padding


def _rewrite_safetensors(source: Window, output: IO[bytes]) -> None:
    header, _ = safetensors_file.read_header(source)
    storages = safetensors_file.read_safetensors(source).storages
    kept = sorted((s for s in storages if s.tensors or s.held_by), key=lambda storage: storage.start)
    position = 0
    for storage in kept:
        header[storage.name]["data_offsets"] = [position, position + storage.nbytes]
        position += storage.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    output.write(len(text).to_bytes(safetensors_file.LENGTH_BYTES, "little") + text)
    for storage in kept:
        output.writelines(read_chunks(storage.open(source.file), 0, storage.nbytes))
