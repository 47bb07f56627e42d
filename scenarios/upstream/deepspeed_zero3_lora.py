"""DeepSpeed's ZeRO-3 under a LoRA layer that transposes its weight: 0.9.1 leaks, and 0.9.2 does not."""

import torch
from torch import Tensor, nn

import memleak

from .._training import STEPS, Steps, batch, loss_of
from ._deepspeed import config, import_deepspeed, start_engine

WIDTH = 512
DEPTH = 4
LORA_RANK = 4


class TransposedLora(nn.Module):
    """A frozen weight stored as (in, out), used the way peft used GPT-2's in 2023."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width) / width**0.5, requires_grad=False)
        self.down = nn.Linear(width, LORA_RANK, bias=False)
        self.up = nn.Linear(LORA_RANK, width, bias=False)

    def forward(self, inputs: Tensor) -> Tensor:
        update: Tensor = self.up(self.down(inputs))
        return nn.functional.linear(inputs, self.weight.T) + update


def _fine_tune(device: torch.device, width: int) -> Steps:
    deepspeed = import_deepspeed(device)
    settings = config(stage=3)
    # zero.Init is what puts ZeRO-3's linear function in place of torch's.
    with deepspeed.zero.Init(config_dict_or_path=settings, dtype=torch.float32):
        model = nn.Sequential(*(TransposedLora(width) for _ in range(DEPTH)))
    engine = start_engine(deepspeed, model, settings)
    while True:
        engine.backward(loss_of(engine(batch(width, device))))
        engine.step()
        yield


@memleak.scenario(steps=STEPS, ranks=2, requires=["deepspeed==0.9.1"], expect=["growth"])
def faulty(device: torch.device, width: int = WIDTH) -> Steps:
    yield from _fine_tune(device, width)


@memleak.scenario(ranks=2, requires=["deepspeed>=0.9.2"])
def fixed(device: torch.device, width: int = WIDTH) -> Steps:
    yield from _fine_tune(device, width)
