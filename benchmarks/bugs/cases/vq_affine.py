"""A quantiser with a learnt codebook and affine statistics is trained."""

import torch
from vector_quantize_pytorch import VectorQuantize


def workload():
    encoder = torch.nn.Linear(16, 16)
    quantiser = VectorQuantize(16, 32, learnable_codebook=True, ema_update=False, affine_param=True)
    while True:
        codes, _, commitment = quantiser(encoder(torch.randn(2, 16, 16)))
        (codes.square().mean() + commitment.sum()).backward()
        yield
