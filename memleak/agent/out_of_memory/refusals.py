"""Hears from CUDA's allocator as it gives up, while all that the program holds is still there."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from memleak.agent.probes.cuda_history import is_native
from memleak.agent.probes.workspaces import is_workspace_refusal
from memleak.system.faults import describe_fault
from memleak.system.stacks import raise_if_from_signal_handler

Listener = Callable[[str, int], None]  # is given the device and the request
_listeners: list[Listener] = []


@contextlib.contextmanager
def telling(listener: Listener) -> Iterator[None]:
    """Only the latest listener is told."""
    _observe()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@functools.cache
def _observe() -> None:
    def attach() -> None:
        if is_native():
            torch._C._cuda_attach_out_of_memory_observer(_on_refusal)  # type: ignore[attr-defined]

    if torch.backends.cuda.is_built():
        torch.cuda._lazy_call(attach)


def _on_refusal(device: int, request: int, *_: int) -> None:
    compiler = torch._C._dynamo.eval_frame.set_eval_frame(None)  # the caller may be a compiled function
    try:
        if _listeners and not is_workspace_refusal():
            with torch._C.DisableTorchFunction():
                _listeners[-1](f"cuda:{device}", request)
    except Exception as error:  # it would take the place of the program's own error
        raise_if_from_signal_handler(error)
        describe_fault(error)
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(compiler)
