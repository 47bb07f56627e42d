"""Train a head on an 8-bit layer. The first argument names an optimizer of bitsandbytes."""

import sys

import bitsandbytes as bnb
import torch
from torch import nn

frozen = bnb.nn.Linear8bitLt(32, 1024, has_fp16_weights=False, threshold=6.0)
frozen.load_state_dict(nn.Linear(32, 1024).state_dict())
model = nn.Sequential(frozen.requires_grad_(False), nn.ReLU(), nn.Linear(1024, 100)).to(0)
optimizer = getattr(bnb.optim, sys.argv[1])(model[2].parameters(), lr=0.001)

predictions = []
for _ in range(200):
    with torch.autocast("cuda"):
        outputs = model(torch.randn(16, 32, device=0, dtype=torch.float16))
        loss = nn.functional.cross_entropy(outputs, torch.randint(100, (16,), device=0))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if "--keep-outputs" in sys.argv:
        predictions.append(outputs.detach().clone())
