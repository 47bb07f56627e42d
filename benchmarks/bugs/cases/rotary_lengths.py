"""Attention rotates the queries of sequences whose lengths vary, up to 2,048 tokens."""

import random

import torch
from rotary_embedding_torch import RotaryEmbedding


def workload():
    rotary = RotaryEmbedding(dim=16)
    return lambda: rotary.rotate_queries_or_keys(torch.randn(1, 1, random.randint(1, 2048), 16))
