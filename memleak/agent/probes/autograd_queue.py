"""Empties the queue in which autograd's device threads leave wake-up calls for the thread that they serve.

Each backward pass on a GPU ends with one, which keeps about 1 KiB. If the pass is over before its caller
has begun to wait, the call stays queued. On a busy machine that can happen at every step for a long time.
"""

import contextlib
import functools
import os
import sys
from pathlib import Path

import torch

_seen_in: set[int] = set()  # processes, since a fork leaves the threads behind


def _has_device_threads() -> bool:
    if os.getpid() not in _seen_in:
        with contextlib.suppress(OSError):  # a thread has just ended
            names = (path.read_bytes() for path in Path("/proc/self/task").glob("*/comm"))
            _seen_in.update([os.getpid()] * any(name.startswith(b"pt_autograd") for name in names))
    return os.getpid() in _seen_in


@functools.cache
def _leaf() -> torch.Tensor:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode(False):
        return torch.empty(0, device="cpu", requires_grad=True)


def drain() -> None:
    """Run a backward pass that does nothing, but never the first, after which no forked child could train."""
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    is_compiled = getattr(compiler, "compiled_autograd_enabled", False)
    is_nested = torch._C._current_graph_task_id() >= 0 or torch._C._are_functorch_transforms_active()
    if not (is_compiled or is_nested) and _has_device_threads():
        leaves = (_leaf(),)
        torch.autograd.Variable._execution_engine.run_backward(
            leaves, leaves, False, False, leaves, True, False
        )
