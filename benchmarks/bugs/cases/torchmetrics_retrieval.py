"""Two queries are scored, whose ids come from a database."""

import torch
from torchmetrics.retrieval import RetrievalMRR


def workload():
    metric, queries = RetrievalMRR(), torch.tensor([17, 250_000]).repeat_interleave(8)

    def evaluate():
        metric.update(torch.rand(16), torch.rand(16) > 0.5, indexes=queries)
        metric.compute()
        metric.reset()

    return evaluate
