"""Prove that a rewritten checkpoint holds the same tensors, from the two files alone."""

from typing import IO

from memleak.checkpoints.contents import Contents, Storage, View
from memleak.checkpoints.footprint import Footprint
from memleak.checkpoints.formats import read_window
from memleak.checkpoints.gather import digest
from memleak.checkpoints.limits import Unreadable
from memleak.checkpoints.streams import Window


def verify(source: Window, output: Window) -> None:
    """Raise `Unreadable` unless every tensor has the same key, dtype, shape, storage and bytes."""
    before = _in_use(read_window(source))
    try:
        after = _in_use(read_window(output))
    except Unreadable as error:
        raise Unreadable(f"the output failed verification, since {error}") from None
    if before.keys() != after.keys():
        raise Unreadable("the output failed verification, since its storages differ")
    for name, old in before.items():
        new = after[name]
        is_alike = _outline(old) == _outline(new)
        if not is_alike or not _same_data(old, old.open(source.file), new, new.open(output.file)):
            raise Unreadable(f"the output failed verification, since {old.key} differs")


def _in_use(contents: Contents) -> dict[str, Storage]:
    used = (storage for storage in contents.storages if storage.tensors or storage.held_by)
    return {storage.record.filename if storage.record else storage.name: storage for storage in used}


def _outline(storage: Storage) -> list[object]:
    return [storage.held_by, *((tensor.key, tensor.dtype, tensor.view.shape) for tensor in storage.tensors)]


def _same_data(old: Storage, old_stream: IO[bytes], new: Storage, new_stream: IO[bytes]) -> bool:
    views = {(before.view, after.view) for before, after in zip(old.tensors, new.tensors, strict=True)}
    if old.held_by or (old.nbytes == new.nbytes and all(before == after for before, after in views)):
        pairs = {(Footprint(0, old.nbytes), Footprint(0, new.nbytes))}
    else:
        pairs = {_in_step(before, after) for before, after in views if 0 not in before.shape}
    return all(digest(old_stream, before) == digest(new_stream, after) for before, after in sorted(pairs))


def _in_step(old: View, new: View) -> tuple[Footprint, Footprint]:
    """Return footprints that visit the same elements of both views in the same order, each about once."""
    size = old.itemsize
    axes = [(1, 1, size)]
    for before, after, count in sorted(zip(old.strides, new.strides, old.shape, strict=True)):
        if count == 1 or before == after == 0:
            continue
        before, after = before * size, after * size
        for index, (inner_before, inner_after, inner_count) in enumerate(axes):
            times = before // inner_before if inner_before else 0
            if times <= inner_count and (before, after) == (times * inner_before, times * inner_after):
                axes[index] = (inner_before, inner_after, inner_count + times * (count - 1))
                break
        else:
            axes.append((before, after, count))
    run = axes.pop(0)[2]
    if any(0 in axis for axis in axes):
        raise Unreadable("the output failed verification, since an expanded view changed")
    old_axes = tuple((before, count) for before, _, count in axes)
    new_axes = tuple((after, count) for _, after, count in axes)
    return Footprint(old.offset * size, run, old_axes), Footprint(new.offset * size, run, new_axes)
