"""A job reads batches from a prepared loader, and ends in the middle of an epoch."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset


def workload():
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(TensorDataset(torch.randn(1024, 128)), batch_size=4))
    while True:
        for (batch,) in loader:
            yield batch.mean()
