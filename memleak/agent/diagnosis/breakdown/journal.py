"""The journal of journal.cpp: each block of a step, with the line, module and operator that made it."""

import atexit
import ctypes
import enum
import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from memleak.agent.probes import cuda, registry
from memleak.agent.probes.cpu import CountingProbe, fetch
from memleak.agent.probes.ledger import Ledger
from memleak.system.native.cache import declare, load_library
from memleak.system.native.compiler import BuildError
from memleak.system.native.installation import installed_torch
from memleak.system.stacks import Stack

NEVER = 2**63 - 1
_HOST_DEVICES = {"cpu": -1, "sim": -2}  # a GPU goes by its index


class Slot(enum.IntEnum):
    """Which step a window is."""

    SETUP = 0  # the highest of set-up and warm-up
    MEASURED = 1  # the highest since
    CURRENT = 2
    MOST_ACTIVATIONS = 3  # of the measured steps. Its `peak` is theirs


class Kind(enum.IntEnum):
    TENSOR = 0
    WORKSPACE = 1  # of cuBLAS
    SEGMENT = 2  # what CUDA's allocator has reserved


class Entry(NamedTuple):
    """A block. Times count the device's events. A size below zero is the going of an older block."""

    address: int
    size: int
    kind: int
    context: int
    born: int
    died: int
    call: int  # -1 if it went within the operator that made it
    died_in_backward: int
    label: int
    padding: int


class Window(NamedTuple):
    """The blocks that were alive at some time in one step."""

    peak: int
    peak_at: int
    start: int
    refused: int  # the size of the last request that the allocator could not meet
    refused_at: int
    entries: list[Entry]


class Context(NamedTuple):
    """What the allocating thread was doing."""

    stack: Stack
    modules: tuple[tuple[int, str], ...]  # each one's `id` and class, outermost first
    operators: tuple[str, ...]  # outermost first
    origin: int  # in backward, the context that made the running node
    is_backward: bool
    has_graph: bool
    ran_backward: bool  # through a node that it made


def _counting_probe() -> CountingProbe:
    probe = registry.cpu_probe()
    if not isinstance(probe, CountingProbe):
        raise BuildError("it needs the counting allocator")
    return probe


def _install(witness: object, library: Any, probe: CountingProbe) -> None:
    """The library looks for `witness` in this frame, so it has to be the first local."""
    module_call = id(torch.nn.Module._wrapped_call_impl.__code__)
    layout = struct.pack("6q", *probe.frame_layout[:4], 0, module_call)
    library.memleak_install(layout, id(witness), probe.stack_reader)


@functools.cache
def _library() -> Any:
    probe, source = _counting_probe(), Path(__file__).with_suffix(".cpp")
    library = load_library(source, lambda: installed_torch().flags("c10", "torch_cpu"))
    number, pointer = ctypes.c_int64, ctypes.c_void_p
    declare(library, ["open", "stop"])
    declare(library, ["install"], pointer, pointer, pointer)
    declare(library, ["close", "step_peak", "restart"], pointer)
    declare(library, ["end_step"], pointer, number, number)
    declare(library, ["observe"], number, number, number, number)
    declare(library, ["label"], pointer, number, number, number)
    declare(library, ["window"], pointer, number, pointer, number, number)
    declare(library, ["table"], pointer, number, number)
    _install(object(), library, probe)
    atexit.register(library.memleak_stop)
    probe.report_to(library.memleak_observe)
    cuda.report_to(library.memleak_observe)
    Ledger.observers["sim"] = lambda *block: library.memleak_observe(_number("sim"), *block, Kind.TENSOR)
    return library


def _number(device: str) -> int:
    return _HOST_DEVICES.get(device) or int(device.partition(":")[2])


def _rows(numbers: list[int], width: int) -> Iterator[tuple[int, ...]]:
    return zip(*[iter(numbers)] * width, strict=True)


class Journal:
    """Records on every device until it is closed. Raises `BuildError` where it cannot."""

    def __init__(self) -> None:
        self._library, self._probe = _library(), _counting_probe()
        self._probe.start_tracing()  # which numbers the stacks
        self._handle = self._library.memleak_open()

    def close(self) -> None:
        self._library.memleak_close(self._handle)
        self._probe.stop_tracing()

    def step_peak(self) -> int:
        """Return the sum of the devices' peaks in the step that is under way."""
        return int(self._library.memleak_step_peak(self._handle))

    def end_step(self, slot: Slot, following: Slot) -> None:
        self._library.memleak_end_step(self._handle, slot, following)

    def restart(self) -> None:
        """Take all steps so far as set-up."""
        self._library.memleak_restart(self._handle)

    def label(self, device: str, address: int, label: int) -> None:
        """Put a number on a live block."""
        self._library.memleak_label(self._handle, _number(device), address, label)

    def window(self, device: str, slot: Slot) -> Window | None:
        numbers = fetch(self._library.memleak_window, self._handle, _number(device), slot)
        if not numbers:
            return None
        peak, peak_at, start, refused, refused_at = numbers[:5]
        entries = list(map(Entry._make, _rows(numbers[5:], len(Entry._fields))))
        return Window(peak, peak_at, start, refused, refused_at, entries)

    def called_modules(self) -> set[int]:
        """Return the `id` of each module that has run."""
        return set(fetch(self._library.memleak_table, 1)[1::3])

    def contexts(self) -> list[Context]:
        # Other threads may add rows meanwhile, so a table is read before those that it refers to.
        contexts, modules, operators, ran, texts = (fetch(self._library.memleak_table, n) for n in range(5))
        names = [ctypes.string_at(text).decode(errors="replace") for text in texts]
        chains: list[tuple[tuple[int, str], ...]] = [()]
        for caller, address, name in _rows(modules[3:], 3):
            chains.append((*chains[caller], (address, names[name])))
        paths: list[tuple[str, ...]] = [()]
        for caller, name in _rows(operators[2:], 2):
            paths.append((*paths[caller], names[name]))
        found = []
        for number, (stack, chain, path, origin, *flags) in enumerate(_rows(contexts, 6)):
            place = (self._probe.stack(stack), chains[chain], paths[path], origin if origin < number else 0)
            found.append(Context(*place, bool(flags[0]), bool(flags[1]), any(ran[number : number + 1])))
        return found
