"""A language model in bfloat16 scores a text, with no labels."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def workload():
    sizes = {"vocab_size": 4096, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)).to(torch.bfloat16).eval()

    def score():
        with torch.no_grad():
            model(torch.randint(4096, (1, 64)))

    return score
