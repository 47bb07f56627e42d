"""One fold of a cross-validation trains a LoRA layer, which is then dropped."""

import torch
from torchtune.modules.peft import LoRALinear

try:
    from torchtune.modules.peft import get_adapter_params
except ImportError:  # before 0.3
    from torchtune.modules.peft.peft_utils import get_adapter_params


def workload():
    model = torch.nn.Sequential(LoRALinear(256, 256, rank=4, alpha=8))
    optimizer = torch.optim.SGD(get_adapter_params(model).values(), lr=0.01)
    while True:
        model(torch.randn(4, 256)).square().mean().backward()
        optimizer.step()
        model.zero_grad()
        yield
