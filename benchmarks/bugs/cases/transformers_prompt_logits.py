"""A language model generates one token after a prompt that is long for its size."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def workload():
    sizes = {"vocab_size": 4096, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)).eval()
    prompt = torch.randint(3, 4096, (1, 64))
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 1, "pad_token_id": 0}
    return lambda: model.generate(prompt, **options)
