"""Spread a model over two cards with `device_map`, and score texts with it."""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

config = LlamaConfig(
    vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=2
)
with tempfile.TemporaryDirectory() as folder:
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    # On a GPU, kernels would be downloaded from the hub.
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="balanced", use_kernels=False)
assert {parameter.device.index for parameter in model.parameters()} == {0, 1}

scores = []
for _ in range(200):
    with torch.no_grad():
        logits = model(torch.randint(256, (2, 8), device=model.device)).logits
    if "--keep-outputs" in sys.argv:
        scores.append(logits.clone())
