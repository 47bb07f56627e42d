"""Asks the real cuDNN which engine it would choose, which from version 9.8 it can tell without a GPU.

This is a program of its own, because in the emulated process the driver has taken cuDNN's name. It reads a
request from each line of its input, and answers with a list of workspaces in bytes, which may be empty.
"""

import contextlib
import ctypes
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

# The numbers of cudnn_graph.h: types of attributes, kinds of descriptors, then attributes.
_INT64, _HEURISTICS_MODE, _NUMERICAL_NOTE, _DESCRIPTOR, _CHAR = 3, 8, 11, 15, 24
_ENGINE, _CONFIG, _PLAN, _DEVICE = 2, 3, 5, 38
_MODE, _RESULTS, _HEURISTICS_DEVICE, _CONFIG_ENGINE, _PLAN_CONFIG, _WORKSPACE = 200, 202, 204, 300, 401, 402
_PLAN_DEVICE, _NOTES, _DEVICE_JSON = 407, 1303, 2702
_INSTANT, _FALLBACK = 0, 2  # modes of the heuristics
_MOST_ENGINES = 32


class Unsupported(Exception):
    """cuDNN answered with an error."""


class Request:
    """The descriptors of one question, which go with it."""

    def __init__(self, cudnn: ctypes.CDLL, cleanup: contextlib.ExitStack) -> None:
        self._cudnn, self._cleanup = cudnn, cleanup

    def _call(self, name: str, *arguments: Any) -> None:
        if getattr(self._cudnn, f"cudnnBackend{name}")(*arguments):
            raise Unsupported(name)

    def _empty(self, kind: int) -> ctypes.c_void_p:
        self._call("CreateDescriptor", kind, ctypes.byref(made := ctypes.c_void_p()))
        self._cleanup.callback(self._cudnn.cudnnBackendDestroyDescriptor, made)
        return made

    def _build(self, kind: int, attributes: list[Any]) -> ctypes.c_void_p:
        """An attribute is a name, a type, a count, and hexadecimal bytes or a list of descriptors."""
        made = self._empty(kind)
        for name, type_, count, given in attributes:
            values: Any
            if type_ == _DESCRIPTOR:
                parts = (self._build(*part) if isinstance(part, list) else part for part in given)
                values = (ctypes.c_void_p * count)(*parts)
            else:
                values = bytes.fromhex(given)
            self._call("SetAttribute", made, name, type_, ctypes.c_int64(count), values)
        self._call("Finalize", made)
        return made

    def _read(self, descriptor: Any, name: int, type_: int, into: "ctypes.Array[Any]") -> list[Any]:
        room, count = ctypes.c_int64(len(into)), ctypes.c_int64()
        self._call("GetAttribute", ctypes.c_void_p(descriptor), name, type_, room, ctypes.byref(count), into)
        return list(into[: count.value])

    def _parts(self, descriptor: Any, name: int, kind: int, most: int) -> list[Any]:
        empty = (ctypes.c_void_p * most)(*(self._empty(kind) for _ in range(most)))
        return self._read(descriptor, name, _DESCRIPTOR, empty)

    def workspaces(self, mode: int, **question: Any) -> list[int]:
        """Return the best engine's. In the fallback mode, add each later one that is smaller still."""
        sizes: list[int] = []
        for asked in (_INSTANT, _FALLBACK) if mode == _FALLBACK else (mode,):
            with contextlib.suppress(Unsupported):
                for size in self._each_workspace(asked, **question):
                    if not sizes or size < sizes[-1]:
                        sizes.append(size)
                    if mode != _FALLBACK or not size:
                        return sizes
            if not sizes:
                break  # the driver has estimated the best one
        return sizes

    def _each_workspace(
        self, mode: int, device: dict[str, Any], heuristics: list[Any], unwanted: list[int]
    ) -> Iterator[int]:
        """Yield that of each engine that has no unwanted note and can be built, the best first."""
        text = json.dumps(device).encode() + b"\0"
        card = self._build(_DEVICE, [[_DEVICE_JSON, _CHAR, len(text), text.hex()]])
        how = [_MODE, _HEURISTICS_MODE, 1, bytes(ctypes.c_int(mode)).hex()]
        asked = self._build(
            heuristics[0], [*heuristics[1], how, [_HEURISTICS_DEVICE, _DESCRIPTOR, 1, [card]]]
        )
        for config in self._parts(asked.value, _RESULTS, _CONFIG, _MOST_ENGINES):
            with contextlib.suppress(Unsupported):
                (engine,) = self._parts(config, _CONFIG_ENGINE, _ENGINE, 1)
                if not set(unwanted) & set(
                    self._read(engine, _NOTES, _NUMERICAL_NOTE, (ctypes.c_int * 32)())
                ):
                    parts = [[_PLAN_CONFIG, _DESCRIPTOR, 1, [config]], [_PLAN_DEVICE, _DESCRIPTOR, 1, [card]]]
                    plan = self._build(_PLAN, parts)
                    yield from self._read(plan.value, _WORKSPACE, _INT64, (ctypes.c_int64 * 1)())


def serve(library: str) -> None:
    answers = os.fdopen(os.dup(sys.stdin.fileno()), "w")  # the input is a socket
    cudnn = ctypes.CDLL(library)
    for line in sys.stdin:
        with contextlib.ExitStack() as cleanup:
            sizes = Request(cudnn, cleanup).workspaces(**json.loads(line))
        print(json.dumps(sizes), file=answers, flush=True)


if __name__ == "__main__" and not os.fork():  # or it would be measured, as a child of the program
    serve(sys.argv[1])
