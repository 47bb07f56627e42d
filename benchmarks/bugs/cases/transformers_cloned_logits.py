"""GPT-2, which returns logits for the whole prompt, generates one token."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel


def workload():
    model = GPT2LMHeadModel(GPT2Config(vocab_size=4096, n_embd=16, n_layer=1, n_head=1)).eval()
    prompt = torch.randint(4096, (1, 64))
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 1, "pad_token_id": 0}
    return lambda: model.generate(prompt, **options)
