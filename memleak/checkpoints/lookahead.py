"""Refuses a long pickle before it is interpreted, which would take ten times as long and gigabytes.

A regular expression steps over the instructions. Its counts are never too high, so the limits themselves
are still the interpreter's to enforce.
"""

import functools
import pickletools
import re
import sys
from collections import defaultdict
from typing import IO

from memleak.checkpoints import limits
from memleak.checkpoints.streams import CHUNK_BYTES

_RUN = 1024
_TENSOR, _FULL_RUN = 1, 2  # the groups of the pattern
_LONGEST = 1024  # of the instructions that it takes
_LENGTH_BYTES = {b"X": 4, b"T": 4, b"B": 4, b"\x8b": 4, b"\x8d": 8, b"\x8e": 8, b"\x96": 8}


@functools.cache
def _pattern() -> re.Pattern[bytes]:
    """Match a run of instructions, and then a reference to a storage if one comes next."""
    codes: dict[int, bytes] = defaultdict(bytes)  # by the size of the argument
    for opcode in pickletools.opcodes:
        is_apart = opcode.code in "KMhJrjG"  # with two forms each, a failure would try every combination
        if not is_apart and opcode.name not in ("STOP", "BINPERSID", "PERSID", "GLOBAL", "INST"):
            codes[opcode.arg.n if opcode.arg else 0] += re.escape(opcode.code.encode("latin-1"))

    def counted(padding: bytes) -> bytes:
        return b"|".join(re.escape(bytes([size]) + padding) + b".{%d}" % size for size in range(256))

    line = rb"[^\n]{0,500}\n"
    # The commonest come first, and a letter is quicker to try than a set.
    forms = [b"K.", b"M..", b"h.", b"J....", b"r....", b"[%s]" % codes[0], b"j....", b"G........"]
    forms += [b"[%s]%s" % (codes[size], b"." * size) for size in (1, 4, 2, 8)]
    forms += [b"[XTB](?:%s)" % counted(bytes(3))]
    forms += [b"[%s](?:%s)" % (codes[pickletools.TAKEN_FROM_ARGUMENT1], counted(b""))]
    forms += [b"[%s]%s" % (codes[pickletools.UP_TO_NEWLINE], line), b"[ci]" + line + line]
    one = b"(?:%s)" % b"|".join(forms)
    possessive = b"+" * (sys.version_info >= (3, 11, 5))  # faster; earlier versions lack it or get it wrong
    runs = [
        b"%s{0,48}%s(?=Q)" % (one, possessive),  # from one tensor to the next
        b"[%s]{%d}" % (codes[0], _RUN - 1),
        # A turn of the loop costs about as much as an instruction, so each takes four.
        b"(?:%s){0,%d}%s%s{0,3}%s" % (one * 4, _RUN // 4 - 1, possessive, one, possessive),
    ]
    return re.compile(b"(?:%s)(?:(Q|P%s)|(%s))?" % (b"|".join(runs), line, one), re.DOTALL)


def look_ahead(stream: IO[bytes], uncounted: int, tensors: int, instructions: int, most: int) -> None:
    """Go on counting from where the interpreter is, and leave the stream there."""
    origin = position = stream.tell()
    data, match, at = b"", _pattern().match, 0  # `data` starts at `position`
    while True:
        while (found := match(data, at)) and found.lastindex:
            at = found.end()
            tensors += found.lastindex == _TENSOR
            instructions += _RUN if found.lastindex == _FULL_RUN else 1
        end = found.end() if found else at
        limits.require_tensor_count(tensors)
        limits.require_at_most(most, instructions, "its pickle", "instructions")
        limits.require_at_most(limits.MAX_PICKLE_BYTES, position + end - uncounted, "its pickle", "bytes")
        if len(data) - end < _LONGEST and (more := stream.read(CHUNK_BYTES)):
            position, data, at = position + at, data[at:] + more, 0  # the unfinished run is matched again
        elif width := _LENGTH_BYTES.get(data[end : end + 1]):
            length = int.from_bytes(data[end + 1 : end + 1 + width], "little")
            uncounted += length if length > limits.LARGE_STRING_BYTES else 0
            at = end + 1 + width + length
            if at > len(data):
                if length > 2**40:  # damage, and too far to seek
                    break
                position, data, at = stream.seek(position + at), b"", 0
        else:  # the end, or damage
            break
    stream.seek(origin)
