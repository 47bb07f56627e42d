"""Where a library's functions lie, also those that it does not export and the loader cannot name."""

import re
import struct
from pathlib import Path
from typing import BinaryIO

# From these, torch asks for a convolution's workspace, and goes on to a smaller one if it is refused.
WORKSPACE_FUNCTIONS = (
    rb"_ZN2at6native(?:L|12_GLOBAL__N_1)?\d+(?:run_conv_plan|generate_and_filter_plans|allocate_workspace)"
)

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_HEADER = struct.Struct("<40xQ12xH2x")  # where the sections are listed, and how many
_SECTION = struct.Struct("<4xI16xQQI20x")  # type, offset, size, the section with its names
_SYMBOL = struct.Struct("<I4xQQ")  # name, address, size
_SYMBOL_TABLE = 2


def find_functions(library: Path, prefix: bytes) -> list[range]:
    """Return the addresses, from the library's start, of those whose mangled names start with a pattern.

    A stripped library has none. Only the matches are decoded, since torch has too many symbols to go through.
    """
    with library.open("rb") as file:
        symbols, names = _read_tables(file)
    wanted = {found.start() + 1 for found in re.finditer(b"\0" + prefix, names)}
    return [
        range(at, at + size) for name, at, size in _SYMBOL.iter_unpack(symbols) if name in wanted and size
    ]


def _read_tables(file: BinaryIO) -> tuple[bytes, bytes]:
    def read(offset: int, size: int) -> bytes:
        file.seek(offset)
        return file.read(size)

    header = read(0, _HEADER.size)
    if header.startswith(_MAGIC):
        start, count = _HEADER.unpack(header)
        sections = list(_SECTION.iter_unpack(read(start, count * _SECTION.size)))
        for kind, offset, size, names in sections:
            if kind == _SYMBOL_TABLE:
                return read(offset, size), read(*sections[names][1:3])
    return b"", b""
