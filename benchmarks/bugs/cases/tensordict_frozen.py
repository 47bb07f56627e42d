"""Each batch is wrapped in a frozen tensorclass."""

import torch
from tensordict import tensorclass


@tensorclass(frozen=True)
class Batch:
    features: torch.Tensor


def workload():
    return lambda: Batch(features=torch.randn(32, 64), batch_size=[32]).features.mean()
