"""The format of `torch.save` before 1.6: five pickles, then each storage's length and data."""

import pickle
from dataclasses import dataclass

from memleak.checkpoints.contents import Contents
from memleak.checkpoints.limits import Unreadable
from memleak.checkpoints.streams import Window
from memleak.checkpoints.tensors import find_tensors
from memleak.checkpoints.unpickler import Pickle, load_inert

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
MAGICS = tuple(pickle.dumps(_MAGIC_NUMBER, protocol) for protocol in range(6))
COUNT_BYTES = 8


@dataclass
class Legacy:
    contents: Contents  # its storages are in the order of the file
    pickle: Pickle
    data_start: int
    data_end: int


def read_legacy(window: Window, *, locate: bool = False) -> Legacy:
    stream = window.buffered()
    for _ in ("magic number", "version", "system"):
        load_inert(stream)
    saved = load_inert(stream, locate=locate)
    names = load_inert(stream).root
    data_start = position = stream.tell()
    contents = Contents("torch legacy", window.length, pickle_bytes=data_start)
    storages = find_tensors(saved, contents)
    is_listed = type(names) is list and all(type(name) is str for name in names)
    if not is_listed or sorted(names) != sorted(storages):
        raise Unreadable("its list of storages does not match its tensors")
    for name in names:
        storage = storages[name]
        stored = window.part(position, COUNT_BYTES + storage.nbytes)
        if int.from_bytes(stored.read(COUNT_BYTES), "little") * storage.itemsize != storage.nbytes:
            raise Unreadable(f"the length before the data of {storage.key} is damaged")
        storage.start = stored.start + COUNT_BYTES
        position += stored.length
        contents.storages.append(storage)
    if extra := window.length - position:
        contents.notes.append(f"{extra:,} bytes follow the checkpoint and are not counted.")
    return Legacy(contents, saved, data_start, position)
