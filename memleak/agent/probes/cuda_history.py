"""The allocator's history, which gives each block its stack. torch switches it for all devices at once."""

from typing import Any

import torch

HISTORY_ENTRIES = 50_000  # each takes host memory, and torch's default is unbounded
_C: Any = torch._C
_NO_COMPILER = object()


class History:
    """Records for as long as anyone asks, and leaves alone a recording that the program started."""

    def __init__(self) -> None:
        self._readers = 0
        self._is_ours = False

    def acquire(self) -> None:
        """Start recording now or, if CUDA has not started, as soon as it does."""
        self._readers += 1
        if torch.cuda.is_initialized():
            self.start_if_wanted()

    def release(self) -> None:
        self._readers -= 1
        if self._is_ours and not self._readers and torch.cuda.is_initialized():  # not in a forked child
            self._is_ours = False
            torch.cuda.memory._record_memory_history(None)

    def start_if_wanted(self) -> None:
        if self._readers and not self._is_ours and is_native() and not _is_recording():
            self._is_ours = True
            _record()

    def forget(self) -> None:
        """Drop the events so far, unless another reader needs them. Live blocks keep their stacks."""
        if self._is_ours and self._readers == 1:
            torch.cuda.memory._record_memory_history(None)
            _record()


history = History()


def take_snapshot() -> dict[str, Any]:
    """Return `torch.cuda.memory._snapshot()`.

    torch looks for generated code among the frames through `torch._inductor`, and so imports the compiler.
    That takes seconds and fills the heap, so a program that has not imported it is given an empty one.
    """
    names = vars(torch)
    names.setdefault("_inductor", _NO_COMPILER)
    try:
        snapshot: dict[str, Any] = torch.cuda.memory._snapshot()
    finally:
        if names.get("_inductor") is _NO_COMPILER:
            del names["_inductor"]
    return snapshot


def is_native() -> bool:
    try:
        return bool(torch.cuda.get_allocator_backend() == "native")
    except RuntimeError:  # a pluggable allocator may have no name
        return False


def _record() -> None:
    # C++ frames would take seconds to symbolise in every snapshot.
    torch.cuda.memory._record_memory_history("all", "alloc", stacks="python", max_entries=HISTORY_ENTRIES)


def _is_recording() -> bool:
    if hasattr(_C, "_cuda_isHistoryEnabled"):
        return bool(_C._cuda_isHistoryEnabled())
    return any(take_snapshot()["device_traces"])
