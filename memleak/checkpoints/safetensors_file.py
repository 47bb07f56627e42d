"""The safetensors format: a length, a JSON header, then the data.

The safetensors library is not used, since it hides the offsets and wants a framework imported.
"""

import itertools
import json
import math
import operator
import re
from typing import Any

from memleak.checkpoints import limits
from memleak.checkpoints.contents import Contents, SavedTensor, Storage, View
from memleak.checkpoints.limits import Unreadable, excerpt
from memleak.checkpoints.streams import Window
from memleak.checkpoints.tensors import are_counts
from memleak.system.text import shown_key

LENGTH_BYTES = 8
METADATA_KEY = "__metadata__"
_DTYPE = re.compile(r"(BF|F|I|U|C)([1-9]\d{0,2})(_\w{1,16})?")
_FAMILIES = {"BF": "bfloat", "F": "float", "I": "int", "U": "uint", "C": "complex"}
_IRREGULAR = {
    "BOOL": ("bool", 8),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F4": ("float4_e2m1fn_x2", 4),  # the shape counts halves of a byte, where torch's counts pairs
}


def parse_json_object(data: bytes, what: str) -> dict[str, Any]:
    values = sum(map(data.count, (b",", b"[", b"{", b'":')))  # each would take some 60 bytes once parsed
    limits.require_at_most(limits.MAX_JSON_VALUES, values, f"its {what}", "values")
    try:
        value = json.loads(data)
    except RecursionError:
        raise Unreadable(f"its {what} is over the limit of nesting") from None
    except ValueError as error:
        raise Unreadable(f"its {what} is not valid JSON ({excerpt(error)})") from None
    if type(value) is not dict:
        raise Unreadable(f"its {what} is not a JSON object")
    return value


def read_header(window: Window) -> tuple[dict[str, Any], int]:
    """Return the header, and where the data starts."""
    length = int.from_bytes(window.read_at(0, LENGTH_BYTES), "little")
    limits.require_at_most(limits.MAX_HEADER_BYTES, length, "its safetensors header", "bytes")
    data = window.part(LENGTH_BYTES, length).read()
    limits.require_tensor_count(data.count(b'"data_offsets":'))  # parsing that many takes seconds
    header = parse_json_object(data, "safetensors header")
    limits.require_tensor_count(len(header) - (METADATA_KEY in header))
    return header, LENGTH_BYTES + length


def read_safetensors(window: Window) -> Contents:
    header, data_start = read_header(window)
    header.pop(METADATA_KEY, None)
    storages = [_storage(name, entry, window, data_start) for name, entry in header.items()]
    contents = Contents("safetensors", window.length, storages)
    position, unused = window.start + data_start, []
    filled = sorted((storage for storage in storages if storage.nbytes), key=lambda storage: storage.start)
    for storage in [*filled, Storage("end", "uint8", 1, 0, start=window.start + window.length)]:
        if storage.start < position:
            raise Unreadable(f"tensor {storage.key} overlaps the one before it")
        if gap := storage.start - position:
            unused.append(Storage(f"at byte {position}", "uint8", 1, gap, start=position))
        position = storage.start + storage.nbytes
    if unused:
        storages += unused
        contents.notes.append("Some bytes belong to no tensor, so the safetensors library will refuse it.")
    return contents


def _storage(name: str, entry: Any, window: Window, data_start: int) -> Storage:
    key = excerpt(shown_key(name))
    fields: Any = entry if type(entry) is dict else {}
    code, shape, offsets = (fields.get(field) for field in ("dtype", "shape", "data_offsets"))
    is_sound = type(code) is str and are_counts(shape) and are_counts(offsets)
    if not is_sound or len(shape) > limits.MAX_DIMENSIONS or len(offsets) != 2:
        raise Unreadable(f"the description of tensor {key} is damaged")
    dtype, bits = _dtype(code, key)
    nbytes, needed = offsets[1] - offsets[0], -(-math.prod(shape) * bits // 8)
    if nbytes != needed:
        raise Unreadable(f"tensor {key} needs {needed:,} bytes and its storage has {nbytes:,}")
    start = window.part(data_start + offsets[0], nbytes).start
    storage = Storage(name, dtype, max(bits // 8, 1), nbytes, start=start)
    if bits % 8:
        storage.held_by = key
    else:
        strides = tuple(itertools.accumulate(reversed(shape), operator.mul, initial=1))[-2::-1]
        storage.tensors.append(SavedTensor(key, dtype, View(0, tuple(shape), strides, storage.itemsize)))
    return storage


def _dtype(code: str, key: str) -> tuple[str, int]:
    """Return torch's name for the dtype, and its bits."""
    if code in _IRREGULAR:
        return _IRREGULAR[code]
    if not (match := _DTYPE.fullmatch(code)):
        raise Unreadable(f"tensor {key} has the unknown dtype {excerpt(code)}")
    return f"{_FAMILIES[match[1]]}{match[2]}{(match[3] or '').lower()}", int(match[2])
