"""Workloads whose memory other people recorded on real GPUs. docs/emulator.md has the sources.

`python recorded.py NAME` prints torch's own counters as JSON. Run each case in a fresh process.
"""

import json
import sys

import torch
from torch import nn
from torch.nn import functional as F


def totals():
    stats = torch.cuda.memory_stats()
    return {
        "reserved": stats["reserved_bytes.all.current"],
        "allocated": stats["allocated_bytes.all.current"],
        "peak_requested": stats["requested_bytes.all.peak"],
    }


def cross_entropy():
    logits = torch.randn(1024, 128_000, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    targets = torch.randint(128_000, (1024,), device="cuda")
    loss = F.cross_entropy(logits, targets)
    loss.backward()
    return totals()


def attention_by_hand():
    q, k, v = (torch.randn(8, 4096, 16, device="cuda", requires_grad=True) for _ in range(3))

    def softmax(scores):
        shifted = scores - scores.max(dim=-1, keepdim=True)[0]
        raised = shifted.exp()
        return raised / raised.sum(dim=-1, keepdim=True)

    def attend():
        scores = torch.einsum("bqd,bkd->bqk", q, k) / 4
        return torch.einsum("bqk,bkd->bqd", softmax(scores), v)

    output = attend()
    output.sum().backward()
    return totals()


def wide_linear():
    layer = nn.Linear(10_000, 50_000, device="cuda")
    for _ in range(3):
        batch = torch.randn(5000, 10_000, device="cuda")
        output = layer(batch)  # noqa: F841 (it stays alive until it is bound again)
    return totals()


def expandable_segments():
    """Needs PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."""
    kept, reserved = [], {}
    for count in range(1, 6):
        kept.append(torch.empty(16 << 20, dtype=torch.uint8, device="cuda"))
        reserved[f"after_{count}"] = torch.cuda.memory_reserved()
    return reserved


def qwen3_8b():
    from transformers import AutoModelForCausalLM, Qwen3Config

    config = Qwen3Config(
        vocab_size=151_936, hidden_size=4096, intermediate_size=12_288, num_hidden_layers=36,
        num_attention_heads=32, num_key_value_heads=8, head_dim=128,
    )  # fmt: skip
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    loaded = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    tokens, cache = torch.arange(9).cuda()[None], None
    with torch.inference_mode():
        for _ in range(2):
            output = model(tokens, past_key_values=cache, use_cache=True)
            tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
    return {"loaded": loaded, "peak_allocated": torch.cuda.max_memory_allocated()}


def convolution_workspaces():
    from memleak.emulator.notes import convolution_margin, read_omissions

    found = []
    shapes = [("bfloat16", 2, 64, 128), ("float32", 2, 64, 128), ("float32", 4, 128, 64)]
    for dtype, batch, channels, size in shapes:
        options = {"dtype": getattr(torch, dtype), "device": "cuda"}
        images = torch.randn(batch, channels, size, size, **options)
        weight = torch.randn(channels, channels, 3, 3, **options)
        torch.cuda.reset_peak_memory_stats()
        output = F.conv2d(images, weight, padding=1)
        found.append(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
        del images, weight, output
        torch.cuda.empty_cache()
    return {"workspaces": found, "margin": convolution_margin(read_omissions())}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
