"""An evaluation loop adds each batch of images to the structural similarity."""

import torch
from torchmetrics import StructuralSimilarityIndexMeasure


def workload():
    metric = StructuralSimilarityIndexMeasure(data_range=1.0)
    return lambda: metric.update(torch.rand(1, 1, 16, 16), torch.rand(1, 1, 16, 16))
