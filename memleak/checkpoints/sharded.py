"""Checkpoints of several files: Hugging Face indexes, `torch.distributed.checkpoint` and DeepSpeed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from memleak.checkpoints import limits
from memleak.checkpoints.contents import Contents
from memleak.checkpoints.formats import identify, opened, read_file, read_window
from memleak.checkpoints.limits import Unreadable, excerpt, reading
from memleak.checkpoints.safetensors_file import parse_json_object
from memleak.checkpoints.tensors import fields_of, is_count
from memleak.checkpoints.unpickler import load_inert

_ZERO_SHARD = re.compile(r"(\w*zero_pp_rank_)(\d{1,9})(_mp_rank_\d+_?optim_states\.pt)")


def _require_shard(folder: Path, name: Any) -> Path:
    is_text = type(name) is str and name.isprintable()
    if not is_text or Path(name).is_absolute() or ".." in Path(name).parts:
        raise Unreadable("it names a shard outside its own folder")
    if not (folder / name).exists():
        raise Unreadable(f"shard {excerpt(name)} is missing")
    return Path(folder, name)


def read_weight_map(index: Path) -> dict[str, str]:
    """Return the name of the shard that holds each key."""
    with opened(index) as window:
        limits.require_at_most(limits.MAX_HEADER_BYTES, window.length, "the index", "bytes")
        data = window.read()
        # Each tensor names its shard. Parsing too many would take seconds.
        limits.require_tensor_count(data.count(b'.safetensors"') + data.count(b'.bin"'))
        weight_map = parse_json_object(data, "index").get("weight_map")
        if type(weight_map) is not dict or not all(type(name) is str for name in weight_map.values()):
            raise Unreadable("its weight_map is not a table of keys and file names")
        limits.require_tensor_count(len(weight_map))
        return weight_map


def read_indexed(index: Path) -> Contents:
    keys_by_shard = defaultdict(list)
    for key, name in read_weight_map(index).items():
        keys_by_shard[name].append(key)
    contents = Contents("sharded", index.stat().st_size)
    with reading(index):
        shards = {name: _require_shard(index.parent, name) for name in sorted(keys_by_shard)}
        for name, path in shards.items():
            shard = read_file(path)
            if shard.format == "safetensors":
                held = {storage.name for storage in shard.storages}
                if absent := [key for key in keys_by_shard[name] if key not in held]:
                    raise Unreadable(f"tensor {excerpt(absent[0])} is missing from shard {excerpt(name)}")
            contents.format = f"sharded {shard.format}"
            contents.add(shard)
    return contents


class _Item(NamedTuple):
    key: str
    is_tensor: bool


def read_distributed(folder: Path, metadata_files: list[Path], others: Iterable[Path]) -> Contents:
    """Read every item that the metadata lists. A shard is a row of zips, so it cannot be read alone."""
    if not metadata_files:
        with reading(folder):
            raise Unreadable("it has .distcp shards and no .metadata, so the save did not finish")
    contents = Contents("torch.distributed.checkpoint")
    shards: dict[str, dict[tuple[int, int], _Item]] = defaultdict(dict)
    for metadata in metadata_files:
        with opened(metadata) as window:
            contents.file_bytes += window.length
            for name, place, item in _listed_items(load_inert(window.buffered()).root):
                if name not in shards:
                    _require_shard(folder, name)
                shards[name][place] = item
    for name, items in shards.items():
        contents.add(_read_distributed_shard(folder / name, items))
    for path in others:
        contents.add(read_file(path))
    return contents


def _listed_items(metadata: Any) -> Iterator[tuple[str, tuple[int, int], _Item]]:
    listed, kinds = (fields_of(metadata).get(field) for field in ("storage_data", "state_dict_metadata"))
    if type(listed) is not dict or type(kinds) is not dict:
        raise Unreadable("it is not the metadata of a distributed checkpoint")
    limits.require_tensor_count(len(listed))
    for index, info in listed.items():
        key, fields = fields_of(index).get("fqn"), fields_of(info)
        name, offset, length = (fields.get(field) for field in ("relative_path", "offset", "length"))
        if type(key) is not str or type(name) is not str or not is_count(offset) or not is_count(length):
            raise Unreadable("its list of items is damaged")
        if fields.get("transform_descriptors"):
            raise Unreadable("its items are compressed or encrypted by an extension")
        yield name, (offset, length), _Item(excerpt(key), "chunks" in fields_of(kinds.get(key)))


def _read_distributed_shard(path: Path, items: dict[tuple[int, int], _Item]) -> Contents:
    contents = Contents("shard")
    with opened(path) as window:
        found = identify(window)
        if found in ("empty", "lfs", "html", "safetensors"):  # the last is what the Hugging Face writer makes
            contents = read_window(window)
            items = {}
        for place, item in items.items():
            stored = window.part(*place)
            if identify(stored) in ("zip", "legacy"):
                part = read_window(stored)
                part.rekey(item.key)
                contents.add(part)
            elif item.is_tensor:  # for anything else, a custom planner may write what it likes
                raise Unreadable(f"the data of tensor {item.key} is damaged")
        contents.file_bytes, contents.pickle_bytes = window.length, 0
    for storage in contents.storages:
        storage.path = path
    return contents


def read_deepspeed(folder: Path, files: list[Path]) -> Contents:
    contents = Contents("DeepSpeed")
    for path in files:
        contents.add(read_file(path))
    if not contents.partitions and not (folder.absolute().parent / "latest").exists():
        return contents  # only the names are DeepSpeed's, so nothing says which files belong
    ranks = defaultdict(set)
    for path in files:
        if match := _ZERO_SHARD.fullmatch(path.name):
            ranks[match[1], match[3]].add(int(match[2]))
    with reading(folder):
        if not any(path.name.endswith("model_states.pt") for path in files):
            raise Unreadable("the shard *_model_states.pt is missing")
        for (before, after), present in ranks.items():
            for rank in range(max(contents.partitions, max(present))):
                if rank not in present:
                    raise Unreadable(f"shard {before}{rank}{after} is missing")
    return contents
