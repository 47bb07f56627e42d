"""A reversible branch is computed at each step, and takes no part in the loss."""

import torch
from revtorch import ReversibleBlock, ReversibleSequence


def workload():
    stem = torch.nn.Linear(32, 32)
    block = ReversibleBlock(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))
    branch = ReversibleSequence(torch.nn.ModuleList([block]))

    def train():
        features = stem(torch.randn(16, 32))
        branch(features)
        features.square().mean().backward()

    return train
