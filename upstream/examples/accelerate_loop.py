"""A training loop under accelerate, which also runs under `accelerate launch`."""

import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(mixed_precision="fp16")
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 100))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
loader = DataLoader(TensorDataset(torch.randn(1600, 32), torch.randint(100, (1600,))), batch_size=16)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

predictions = []
for _ in range(4):
    for inputs, targets in loader:
        optimizer.zero_grad()
        outputs = model(inputs)
        accelerator.backward(nn.functional.cross_entropy(outputs, targets))
        optimizer.step()
        scheduler.step()
        if "--keep-outputs" in sys.argv:
            predictions.append(outputs.detach().clone())
accelerator.end_training()
