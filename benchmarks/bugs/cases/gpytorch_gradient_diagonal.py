"""The prior variances of a function and its gradient are computed at 256 points."""

import torch
from gpytorch.kernels import RBFKernelGrad


def workload():
    kernel = RBFKernelGrad()
    return lambda: kernel(torch.rand(256, 2), diag=True)
