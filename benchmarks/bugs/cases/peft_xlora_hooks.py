"""A small language model with a mixture of two LoRA experts generates two tokens for each request."""

import tempfile

import torch
from peft import LoraConfig, XLoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM


def language_model():
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes))


def workload():
    with tempfile.TemporaryDirectory() as folder:
        experts = {name: f"{folder}/{name}" for name in "01"}
        for path in experts.values():
            get_peft_model(language_model(), LoraConfig(target_modules=["q_proj"])).save_pretrained(path)
        config = XLoraConfig(task_type="CAUSAL_LM", hidden_size=16, xlora_depth=1, adapters=experts)
        model = get_peft_model(language_model(), config).eval()
    prompt = torch.randint(3, 32, (1, 8))
    options = {"min_new_tokens": 2, "max_new_tokens": 2, "pad_token_id": 0}
    return lambda: model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **options)
