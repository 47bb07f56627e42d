"""A model with a privacy engine attached is evaluated under no_grad, while still in training mode."""

import torch
from opacus import PrivacyEngine


def workload():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    PrivacyEngine(model, sample_rate=0.01, noise_multiplier=1.0, max_grad_norm=1.0).attach(optimizer)
    while True:
        with torch.no_grad():
            model(torch.randn(16, 32))
        yield
