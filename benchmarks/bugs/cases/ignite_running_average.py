"""A training loop smooths its loss for display."""

import torch
from ignite.metrics import RunningAverage


def workload():
    model, average = torch.nn.Linear(32, 1), RunningAverage(output_transform=lambda loss: loss)
    while True:
        loss = model(torch.randn(16, 32)).square().mean()
        loss.backward()
        average.update(loss)
        average.compute()
        yield
