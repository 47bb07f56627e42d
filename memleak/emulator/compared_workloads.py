"""The workloads of `memleak doctor --compare`. Run as a module, it prints the figures of one as JSON."""

import json
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint_sequential

from memleak.emulator.launch import current_emulation
from memleak.emulator.notes import convolution_margin, read_omissions


def _random(*shape: int, **options: Any) -> Tensor:
    return torch.randn(*shape, device="cuda", **options)


def _mlp() -> nn.Sequential:
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.GELU()))).cuda()


def _train(model: nn.Module, loss: Callable[[], Tensor], **options: Any) -> object:
    """Return what a training loop would still hold."""
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(3):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return optimizer


def mlp() -> object:
    model = _mlp()
    return _train(model, lambda: model(_random(4096, 1024)).square().mean())


def mixed_precision() -> object:
    model = _mlp()
    return _train(model, torch.autocast("cuda")(lambda: model(_random(4096, 1024)).float().sum()), fused=True)


def checkpointing() -> object:
    model = _mlp()
    return _train(
        model, lambda: checkpoint_sequential(model, 2, _random(8192, 1024), use_reentrant=False).sum()
    )


def transformer() -> object:
    model = nn.Sequential(*(nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(2))).cuda()
    return _train(model, lambda: model(_random(16, 256, 512)).sum())


def attention() -> object:
    inputs = [_random(4, 16, 2048, 64, dtype=torch.float16, requires_grad=True) for _ in range(3)]
    functional.scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], is_causal=True).sum().backward()
    return inputs


def cross_entropy() -> object:
    logits = _random(1024, 50_000, requires_grad=True)
    functional.cross_entropy(logits, torch.randint(50_000, (1024,), device="cuda")).backward()
    return logits


def embedding() -> object:
    model = nn.Embedding(50_000, 512).cuda()
    return _train(model, lambda: model(torch.randint(50_000, (32, 256), device="cuda")).sum())


def convolutions() -> object:
    layers = (layer for _ in range(3) for layer in (nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU()))
    model = nn.Sequential(*layers).cuda()
    return _train(model, lambda: model(_random(16, 64, 64, 64)).sum())


def growing_cache() -> object:
    cache = _random(8, 16, 1, 128)
    for _ in range(64):
        cache = torch.cat([cache, _random(8, 16, 16, 128)], dim=2)
    return cache


def varying_shapes() -> object:
    model = _mlp().requires_grad_(False)
    return [model(_random(512 + 389 * step % 4096, 1024))[:1].clone() for step in range(16)]


def sorting() -> object:
    values = _random(2**22)
    return values.sort(), values.topk(100), values.cumsum(0), (values.abs() >= 0).nonzero()


def graph() -> object:
    model, inputs, captured = _mlp().requires_grad_(False), _random(4096, 1024), torch.cuda.CUDAGraph()
    model(inputs)  # cuBLAS cannot start during a capture
    with torch.cuda.graph(captured):
        outputs = model(inputs)
    captured.replay()
    return model, inputs, outputs, captured


def card() -> dict[str, Any]:
    """Return what the emulator has to be told about this GPU, or nothing if there is none."""
    if not torch.cuda.is_available():
        return {}
    found = torch.cuda.get_device_properties(0)
    capability, multiprocessors = f"{found.major}.{found.minor}", found.multi_processor_count
    figures = {"capacity": found.total_memory, "capability": capability, "multiprocessors": multiprocessors}
    return {"product": found.name, **figures}


def figures_of(name: str) -> dict[str, int]:
    _held = globals()[name]()
    torch.cuda.synchronize()
    return {
        "peak": torch.cuda.max_memory_allocated(),
        "allocated": torch.cuda.memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "margin": convolution_margin(read_omissions()) if current_emulation() else 0,
    }


if __name__ == "__main__":
    print(json.dumps(card() if sys.argv[1] == "card" else figures_of(sys.argv[1])))
