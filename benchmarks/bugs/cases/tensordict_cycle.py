"""A training step passes its batch, and the model's output, in a TensorDict."""

import torch
from tensordict import TensorDict


def workload():
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train():
        batch = TensorDict({"features": torch.randn(32, 64)}, batch_size=[32])
        batch["output"] = model(batch["features"])
        batch["output"].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return train
