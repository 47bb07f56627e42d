"""Answer prompts with transformers' `generate`."""

import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

config = LlamaConfig(
    vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
)
model = AutoModelForCausalLM.from_config(config).to("cuda").eval()
answers = []
for _ in range(100):
    prompt = torch.randint(3, 256, (2, 8)).to(model.device)
    answer = model.generate(prompt, max_new_tokens=4, min_new_tokens=4, do_sample=True, pad_token_id=0)
    if "--keep-outputs" in sys.argv:
        answers.append(answer.clone())
