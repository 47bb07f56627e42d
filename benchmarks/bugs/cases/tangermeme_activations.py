"""A long-lived model's predictions on DNA are attributed to their bases."""

import torch
from tangermeme.deep_lift_shap import deep_lift_shap

MODEL = torch.nn.Sequential(
    torch.nn.Conv1d(4, 64, 1), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(64 * 128, 1)
)


def sequences(*shape):
    return torch.nn.functional.one_hot(torch.randint(4, (*shape, 128)), 4).transpose(-1, -2).float()


def workload():
    return lambda: deep_lift_shap(MODEL, sequences(1), references=sequences(1, 2), device="cpu")
