"""Finds the parameters through which a compiled kernel can write. The driver asks as it loads a module.

Triton keeps a kernel's PTX in the binary, for debuggers. Each pointer is followed through the registers
to the addresses that are stored to. An empty answer means that the kernel may write anywhere.
"""

import ctypes
import re
import struct
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

_SECTION = b".nv_debug_ptx_txt\0"
_COMMENT_OR_LABEL = re.compile(r"//.*|^[ \t]*[\w$]+:(?!:)", re.MULTILINE)
_FUNCTION = re.compile(r"\.(entry|func)\b")
_HEAD = re.compile(r"\s*([\w$]+)\s*\(([^)]*)\)")
_INSTRUCTION = re.compile(r"(?:^|[;{}])[ \t]*(?:@!?%?\w+\s+)?([a-z][\w.:]*)\s+([^;]*)(?=;)", re.MULTILINE)
_FIRST_OPERAND = re.compile(r"\{[^}]*\}|[^,]*")
_ADDRESS = re.compile(r"\[\s*([%\w$]+)")
_REGISTER = re.compile(r"%(?!p\d)\w+")  # a predicate carries no address
_STORES = ("st", "atom", "red")
_PRIVATE_SPACES = re.compile(r"\.(shared|local|param)")
# These write through a descriptor, or in another way that is not traced.
_OTHER_WRITES = re.compile(
    r"cp\.(reduce\.)?async\.bulk[\w.]*\.global\.shared|multimem|su(st|red)|wmma\.store"
)
_SCRATCH = "scratch"  # stands for all of shared and local memory, as if it were one register


def describe_file(path: str) -> str:
    """Return the name of a binary's kernel, then the positions of its written parameters, as words."""
    image = Path(path).read_bytes()
    return describe(_embedded_ptx(lambda start, size: image[start : start + size]))


def describe_image(address: str) -> str:
    """Return the same for a binary in memory."""
    return describe(_embedded_ptx(lambda start, size: ctypes.string_at(int(address) + start, size)))


def describe(ptx: str) -> str:
    """Return the same for PTX."""
    _, *parts = _FUNCTION.split(_COMMENT_OR_LABEL.sub("", ptx))
    functions = list(zip(parts[::2], parts[1::2], strict=True))
    kernels = [text for kind, text in functions if kind == "entry"]
    if len(kernels) != 1 or not (head := _HEAD.match(kernels[0])) or _OTHER_WRITES.search(ptx):
        return ""
    pointers = {text.split()[-1]: at for at, text in enumerate(head[2].split(",")) if ".ptr" in text}
    flows, addresses = _read_body(kernels[0])
    reached = _derived_from(set(pointers), flows)
    if not addresses <= reached:  # a pointer that was loaded from a table, or passed as a number
        return ""
    if any(_read_body(text)[1] for kind, text in functions if kind == "func"):
        written = list(pointers.values())
    else:
        written = [at for name, at in pointers.items() if addresses & _derived_from({name}, flows)]
    return " ".join([head[1], *map(str, written)])


def _read_body(text: str) -> tuple[dict[str, set[str]], set[str]]:
    """Return the registers that each register or parameter flows into, and those that are stored through."""
    flows: dict[str, set[str]] = defaultdict(set)
    addresses = set()
    for opcode, operands in _INSTRUCTION.findall(text):
        kind, is_private = opcode.partition(".")[0], _PRIVATE_SPACES.search(opcode)
        first = _FIRST_OPERAND.findall(operands)[0]
        targets, origins = _REGISTER.findall(first), _REGISTER.findall(operands[len(first) :])
        if kind in _STORES and not is_private:
            addresses.update(_ADDRESS.findall(operands)[:1])
        elif kind in ("st", "stmatrix"):
            for origin in origins:
                flows[origin].add(_SCRATCH)
        elif "[" not in first:
            if opcode.startswith("ld.param"):
                origins = [_SCRATCH] if "retval" in operands else _ADDRESS.findall(operands)
            elif "[" in operands:  # what is loaded does not derive from its address
                origins = [_SCRATCH] if is_private else []
            for origin in origins:
                flows[origin].update(targets)
    return flows, addresses


def _derived_from(names: set[str], flows: dict[str, set[str]]) -> set[str]:
    reached, waiting = set(names), list(names)
    while waiting:
        new = flows[waiting.pop()] - reached
        reached |= new
        waiting += new
    return reached


def _embedded_ptx(read: Callable[[int, int], bytes]) -> str:
    header = read(0, 64)
    if not header.startswith(b"\x7fELF\x02"):
        return ""
    table, entry_size, count, names_at = struct.unpack_from("<Q10xHHH", header, 40)
    sections = [struct.unpack("<I20xQQ", read(table + at * entry_size, 40)) for at in range(count)]
    names = read(*sections[names_at][1:])
    found = (read(start, size) for name, start, size in sections if names.startswith(_SECTION, name))
    return next(found, b"").decode(errors="replace").replace("\0", "\n")
