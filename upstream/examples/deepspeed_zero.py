"""Train with DeepSpeed in fp16. The first argument is the ZeRO stage."""

import sys

import deepspeed
import torch
from torch import nn
from torch.utils.data import TensorDataset

config = {
    "train_micro_batch_size_per_gpu": 16,
    "optimizer": {"type": "Adam", "params": {"lr": 0.001}},
    "fp16": {"enabled": True},
    "zero_optimization": {"stage": int(sys.argv[1])},
}
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 100))
examples = TensorDataset(torch.randn(1600, 32).half(), torch.randint(100, (1600,)))
engine, _, loader, _ = deepspeed.initialize(
    model=model, model_parameters=model.parameters(), training_data=examples, config=config
)

predictions = []
for _ in range(4):
    for inputs, targets in loader:
        outputs = engine(inputs.to(engine.device))
        engine.backward(nn.functional.cross_entropy(outputs, targets.to(engine.device)))
        engine.step()
        if "--keep-outputs" in sys.argv:
            predictions.append(outputs.detach().clone())
