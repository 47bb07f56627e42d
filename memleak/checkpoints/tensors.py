"""Find the tensors, with their keys and storages, in the inert form of a torch pickle."""

import re
from collections.abc import Iterator
from typing import Any, TypeGuard

from memleak.checkpoints import limits
from memleak.checkpoints.contents import ROOT_KEY, Array, Contents, SavedTensor, Storage, View
from memleak.checkpoints.limits import Unreadable, excerpt
from memleak.checkpoints.unpickler import Call, Global, Located, Persistent, Pickle, Skipped
from memleak.system.text import shown_key

_STORAGE_TYPES = {
    "Untyped": "uint8",
    "_Untyped": "uint8",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "ComplexHalf": "complex32",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
} | {name: name.lower() for name in ("Bool", "BFloat16", "QInt8", "QUInt8", "QInt32", "QUInt4x2", "QUInt2x4")}
# Their shapes count parts of bytes and their offsets whole bytes, so torch has no views of them.
PACKED_DTYPES = ("quint4x2", "quint2x4")
_REBUILDERS = {f"torch._utils._rebuild_{name}" for name in ("tensor", "tensor_v2", "tensor_v3", "qtensor")}
_DEFERRING = re.compile(r"torch\._?tensor\._rebuild_from_type(_v2)?")
_ARRAY_MAKERS = re.compile(r"numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)")
# Protocol 0 can only hold text, so it stores the printed form of the id.
_PRINTED_ID = re.compile(r"\('storage', <class '([\w.]+)'>, '(\w+)', '([^']*)', (\d{1,19})(?:, None)?\)")
_UNNAMED_KEYS = ("_modules", "_parameters", "_buffers")
_NODES = (dict, list, tuple, Call, Persistent)


def find_tensors(pickle: Pickle, contents: Contents) -> dict[str, Storage]:
    """Return the storages that the pickle names, and add its arrays and remarks to `contents`."""
    return _Search(pickle, contents).run()


def fields_of(value: Any) -> dict[Any, Any]:
    """Return the items of a mapping or the attributes of an object, and nothing for anything else."""
    if type(value) is Call:
        value = value.items or value.state
    return value if type(value) is dict else {}


def is_count(value: Any) -> TypeGuard[int]:
    return type(value) in (int, Located) and 0 <= value < 2**63


def are_counts(values: Any) -> bool:
    return type(values) in (tuple, list) and all(map(is_count, values))


def _itemsize(dtype: str) -> int | None:
    """Read a dtype's size from its name, so that dtypes newer than this code work too."""
    if dtype == "bool":
        return 1
    match = re.match(r"(?:u?int|b?float|b?complex|bits)(\d{1,3})", dtype)
    return max(int(match[1]) // 8, 1) if match else None


def _below(key: str, name: Any) -> str:
    if type(name) is not str:
        name = str(name) if is_count(name) or type(name) in (float, bytes, bool) else "(key)"
    elif name in _UNNAMED_KEYS:
        return key
    return excerpt(f"{key}.{shown_key(name)}" if key else shown_key(name))


def _entries(mapping: dict[Any, Any], key: str) -> Iterator[tuple[Any, str]]:
    for name, value in mapping.items():
        if type(name) in _NODES:
            yield name, _below(key, name)
        if type(value) in _NODES:
            yield value, _below(key, name)


def _elements(values: Any, key: str) -> Iterator[tuple[Any, str]]:
    return ((value, _below(key, index)) for index, value in enumerate(values) if type(value) in _NODES)


def _parts(values: Any, key: str) -> Iterator[tuple[Any, str]]:
    """Positions within arguments and state mean nothing to a user, so they add nothing to the key."""
    return ((value, key) for value in (values if type(values) is tuple else (values,)))


def _stored_length(value: Any) -> int:
    if type(value) is Call and type(value.args) is tuple and value.args:  # protocol 2 encodes bytes
        value = value.args[0]
    if type(value) is str:
        return len(value.encode("utf-8", "replace"))
    return value.length if type(value) is Skipped else len(value) if type(value) is bytes else 0


class _Search:
    def __init__(self, pickle: Pickle, contents: Contents) -> None:
        self.pickle, self.contents = pickle, contents
        self.storages: dict[str, Storage] = {}
        self.unused = {reference: self._resolve(reference.id) for reference in pickle.persistent}
        self.references = dict(self.unused)
        self.count = 0

    def run(self) -> dict[str, Storage]:
        seen: set[int] = set()
        trail = [iter([(self.pickle.root, "")])]
        while trail:
            for node, key in trail[-1]:
                if type(node) in _NODES and node and id(node) not in seen:
                    seen.add(id(node))
                    trail.append(self._children(node, key))
                    break
            else:
                trail.pop()
            limits.require_at_most(limits.MAX_NESTING, len(trail) - 1, "its pickle", "levels of nesting")
        for reference in list(self.unused):  # loading would still hand it to something
            self._hold(reference, "(unnamed)")
        partitions = fields_of(fields_of(self.pickle.root).get("optimizer_state_dict")).get("partition_count")
        counts = partitions if type(partitions) is list else [partitions]
        self.contents.partitions = max((count for count in counts if is_count(count)), default=0)
        return self.storages

    def _resolve(self, identity: Any) -> tuple[Storage, int] | None:
        """Return the storage, and the element of it where the reference starts."""
        if type(identity) is str and (match := _PRINTED_ID.fullmatch(identity)):
            identity = ("storage", Global(match[1]), match[2], match[3], int(match[4]))
        if type(identity) is tuple and identity[:1] == ("module",):
            return None
        if type(identity) is not tuple or len(identity) not in (5, 6) or identity[0] != "storage":
            raise Unreadable("its pickle refers to something that is not a torch storage")
        _, kind, name, _, count, *rest = identity
        if type(kind) is not Global or type(name) is not str or not is_count(count):
            raise Unreadable("the description of a storage is damaged")
        if (storage := self.storages.get(name)) is None:
            dtype = _STORAGE_TYPES.get(kind.name.rpartition(".")[2].removesuffix("Storage"), "")
            if (itemsize := _itemsize(dtype.removeprefix("q"))) is None:
                raise Unreadable(f"storage {excerpt(name)} has the unknown type {excerpt(kind.name)}")
            storage = self.storages[name] = Storage(name, dtype, itemsize, count * itemsize)
        storage.counts.append(count)
        if not rest or rest[0] is None:
            return storage, 0
        if type(rest[0]) is not tuple or len(rest[0]) != 3 or not is_count(rest[0][1]):
            raise Unreadable("the description of a storage is damaged")
        storage.counts.append(int(count))  # not `Located`: a part of a storage cannot be rewritten
        return storage, rest[0][1]

    def _hold(self, reference: Persistent, key: str) -> None:
        self.unused.pop(reference, None)
        if found := self.references[reference]:
            found[0].held_by = found[0].held_by or key or ROOT_KEY

    def _children(self, node: Any, key: str) -> Iterator[tuple[Any, str]]:
        if type(node) is dict:
            yield from _entries(node, key)
        elif type(node) is Persistent:
            self._hold(node, key)
        elif type(node) is Call:
            yield from self._call(node.name, node.args, node.state, key)
            if node.items:
                yield from _entries(node.items, key)
            if node.appended:
                yield from _elements(node.appended, key)
            if node.state is not None:
                yield from _parts(node.state, key)
            if type(node.function) is not Global:
                yield node.function, key
        else:
            yield from _elements(node, key)

    def _call(self, name: str, args: Any, state: Any, key: str) -> Iterator[tuple[Any, str]]:
        if type(args) is not tuple or not args:
            yield args, key
            return
        if name not in _REBUILDERS and len(args) == 4 and _DEFERRING.fullmatch(name):
            yield from _parts(args[3], key)
            name, args = Call(args[0], None).name, args[2]
        if name in _REBUILDERS:
            self._add_tensor(name, args, key or ROOT_KEY)
            args = args[4:]
        elif name == "collections.OrderedDict" and type(args) is tuple and args and type(args[0]) is list:
            for pair in args[0]:  # as Python 2 wrote it
                is_pair = type(pair) in (list, tuple) and len(pair) == 2
                yield (pair[1], _below(key, pair[0])) if is_pair else (pair, key)
        elif _ARRAY_MAKERS.fullmatch(name) and args:
            data = state[-1] if type(state) is tuple and state else args[0]
            self.contents.arrays.append(Array(key or ROOT_KEY, _stored_length(data)))
        yield from _parts(args, key)

    def _add_tensor(self, rebuilder: str, args: Any, key: str) -> None:
        self.count += 1
        limits.require_tensor_count(self.count)
        is_v3 = rebuilder.endswith("_v3")
        is_whole = type(args) is tuple and len(args) >= (7 if is_v3 else 4) and type(args[0]) is Persistent
        found = self.references[args[0]] if is_whole else None
        if found is None:
            raise Unreadable(f"the description of tensor {key} is damaged")
        storage, first_element = found
        offset, shape, strides = args[1:4]
        if type(shape) in (tuple, list):
            limits.require_at_most(limits.MAX_DIMENSIONS, len(shape), f"tensor {key}", "dimensions")
        if not (is_count(offset) and are_counts(shape) and are_counts(strides)):
            raise Unreadable(f"tensor {key} has a negative or damaged offset, shape or stride")
        if len(shape) != len(strides):
            raise Unreadable(f"tensor {key} has {len(shape)} dimensions and {len(strides)} strides")
        dtype = excerpt(Call(args[6], None).name.rpartition(".")[2]) if is_v3 else storage.dtype
        itemsize = _itemsize(dtype) if is_v3 else storage.itemsize
        self.unused.pop(args[0], None)
        if itemsize is None or dtype in PACKED_DTYPES:
            self._hold(args[0], key)
            storage.dtype = dtype
            return
        start = offset + first_element if first_element else offset  # a sum would no longer be `Located`
        view = View(start, tuple(shape), tuple(strides), itemsize)
        last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if 0 not in shape and (last + 1) * itemsize > storage.nbytes:
            sizes = f"it needs {(last + 1) * itemsize:,} bytes and the storage has {storage.nbytes:,}"
            raise Unreadable(f"tensor {key} is a view outside its storage: {sizes}")
        storage.tensors.append(SavedTensor(key, dtype, view))
