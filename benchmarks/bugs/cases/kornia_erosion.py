"""A mask is eroded with a square of 7 by 7."""

import torch
from kornia.morphology import erosion


def workload():
    square = torch.ones(7, 7)
    return lambda: erosion(torch.rand(1, 1, 64, 64), square)
