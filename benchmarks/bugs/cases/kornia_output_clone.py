"""A volume with no batch dimension is flipped, and keeps its shape."""

import torch
from kornia.augmentation import RandomHorizontalFlip3D


def workload():
    flip, volume = RandomHorizontalFlip3D(p=1.0, keepdim=True), torch.rand(1, 32, 64, 64)
    return lambda: flip(volume)
