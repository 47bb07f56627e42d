"""Measures the plain torch baselines of Liger-Kernel's benchmarks.

A kernel is a function that builds its tensors and returns the call to measure. Its arguments have the
names of the published table's columns. Where a script also holds the weights of Liger's own module, so does
the function, as `unused`.
"""

import gc

import liger_layers
import liger_losses
import torch
from rows import measure_each

CALLS = 3  # the table has the median of ten, and from the second call on they are alike


def measure(kernel, dtype="float32", **sizes):
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # another kernel's script never had them
    torch.cuda.empty_cache()
    build = getattr(liger_layers, kernel, None) or getattr(liger_losses, kernel)
    torch.manual_seed(0)
    with torch.device("cuda"):
        call = build(dtype=getattr(torch, dtype), **sizes)
    for _ in range(CALLS):
        torch.cuda.reset_peak_memory_stats()
        call()
    return torch.cuda.max_memory_allocated()


if __name__ == "__main__":
    measure_each(measure)
