"""torch's zip format, which `torch.save` and `torch.jit.save` both write."""

import struct
import zipfile
from dataclasses import dataclass

from memleak.checkpoints import limits
from memleak.checkpoints.contents import Contents, Storage
from memleak.checkpoints.limits import Unreadable, excerpt
from memleak.checkpoints.streams import Window, open_record
from memleak.checkpoints.tensors import find_tensors
from memleak.checkpoints.unpickler import Pickle, load_inert

_DEFLATE_RATIO = 1032  # the most that the method can achieve
_OTHER_RECORDS = 16  # that are not storages


@dataclass
class Archive:
    contents: Contents
    records: list[zipfile.ZipInfo]
    pickles: dict[str, Pickle]  # by record name


def read_zip(window: Window, *, locate: bool = False) -> Archive:
    records = _list_records(window)
    pickles = (name for name in records if name.endswith("/data.pkl") and name.count("/") == 1)
    if not (prefix := next(pickles, "").removesuffix("data.pkl")):
        raise Unreadable("it is a zip archive without a data.pkl, so torch.save did not write it")
    is_script = f"{prefix}constants.pkl" in records
    contents = Contents("TorchScript" if is_script else "torch zip", window.length)
    archive = Archive(contents, list(records.values()), {})
    for part in ("data", "constants") if is_script else ("data",):
        record = records[f"{prefix}{part}.pkl"]
        require_sound(record, window)
        if record.file_size > max(2**20, limits.MAX_INFLATION * record.compress_size):
            raise Unreadable(f"its pickle is over the limit of {limits.MAX_INFLATION}-fold compression")
        most = limits.MAX_INSTRUCTIONS_AMONG_ARRAYS if record.file_size > limits.MAX_PICKLE_BYTES else None
        pickle = load_inert(open_record(window, record), locate=locate, max_instructions=most)
        archive.pickles[record.filename] = pickle
        found = Contents(part, pickle_bytes=record.file_size)
        found.storages = _place(find_tensors(pickle, found), records, f"{prefix}{part}/", window)
        if part == "constants":
            found.rekey(part)
        archive.contents.add(found)
    return archive


class _Directory(Window):
    """Counts the records as `zipfile` reads their list, since it takes seconds to parse a million."""

    def read(self, size: int = -1) -> bytes:
        data = super().read(size)
        limits.require_tensor_count(data.count(b"PK\x01\x02") - _OTHER_RECORDS)
        return data


def _list_records(window: Window) -> dict[str, zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(_Directory(window.file, window.start, window.length)) as archive:
            records = archive.infolist()
    except Unreadable:
        raise
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError, struct.error) as error:
        if b"PK\x05\x06" not in window.read_at(max(window.length - 2**16, 0), 2**16)[:-18]:
            raise Unreadable("it is truncated: the zip directory at its end is missing") from None
        raise Unreadable(f"its zip directory is damaged ({excerpt(error)})") from None
    return {record.filename: record for record in records if not record.filename.endswith("/")}


def require_sound(record: zipfile.ZipInfo, window: Window) -> None:
    if record.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or record.flag_bits & 1:
        raise Unreadable(f"record {excerpt(record.filename)} is encrypted or oddly compressed")
    if record.compress_type == zipfile.ZIP_DEFLATED:
        is_sized = record.file_size <= _DEFLATE_RATIO * record.compress_size
    else:
        is_sized = record.file_size == record.compress_size
    if not is_sized or not 0 <= record.header_offset <= window.length - record.compress_size:
        raise Unreadable(f"it is truncated or damaged: record {excerpt(record.filename)} lies outside it")


def _place(
    storages: dict[str, Storage], records: dict[str, zipfile.ZipInfo], folder: str, window: Window
) -> list[Storage]:
    for name, record in records.items():
        if not name.startswith(folder):
            continue
        require_sound(record, window)
        key = name.removeprefix(folder)
        storage = storages.get(key) or storages.setdefault(key, Storage(key, "uint8", 1, 0))
        if record.file_size < storage.nbytes:
            sizes = f"{storage.nbytes:,} bytes and its record has {record.file_size:,}"
            raise Unreadable(f"the storage of {storage.key} needs {sizes}")
        storage.nbytes, storage.record, storage.start = record.file_size, record, window.start
    for storage in storages.values():
        if storage.record is None:
            raise Unreadable(f"record {excerpt(folder + storage.name)}, with {storage.key}, is missing")
    return list(storages.values())
