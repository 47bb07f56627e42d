"""An encoder is trained through a residual quantiser with moving-average codebooks."""

import torch
from vector_quantize_pytorch import ResidualVQ


def workload():
    encoder, quantiser = torch.nn.Linear(16, 16), ResidualVQ(dim=16, num_quantizers=2, codebook_size=32)
    while True:
        codes, _, commitment = quantiser(encoder(torch.randn(2, 16, 16)))
        (codes.square().mean() + commitment.sum()).backward()
        yield
