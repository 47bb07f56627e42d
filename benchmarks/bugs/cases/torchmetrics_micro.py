"""Token accuracy is tracked over a vocabulary of 500."""

import torch
from torchmetrics.classification import MulticlassAccuracy


def workload():
    metric = MulticlassAccuracy(num_classes=500, average="micro")
    return lambda: metric.update(torch.randint(500, (64,)), torch.randint(500, (64,)))
