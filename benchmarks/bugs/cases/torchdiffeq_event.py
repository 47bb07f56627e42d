"""A decay is integrated by the adjoint method until it has halved."""

import torch
from torchdiffeq import odeint_adjoint, odeint_event


class Decay(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = torch.nn.Parameter(torch.tensor(1.0))

    def forward(self, time, amount):
        return -self.rate * amount


def halved(time, amount):
    return amount.mean() - 0.5


def workload():
    decay, start = Decay(), torch.tensor(0.0)
    solver = {"method": "euler", "options": {"step_size": 0.4}, "atol": 0.01}
    solver["odeint_interface"] = odeint_adjoint
    return lambda: odeint_event(decay, torch.ones(256), start, event_fn=halved, **solver)
