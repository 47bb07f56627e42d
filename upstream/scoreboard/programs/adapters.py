"""Measures a fine-tune of Llama 3.2 3B as PEFT's method comparison does: its most reserved bytes.

The recipe sorts each twenty batches from long to short, and empties the cache every ten steps.
So the longest batch comes right after an empty cache, and sets the peak.
"""

import os

import peft
import torch
from peft.optimizers import create_lorafa_optimizer
from rows import measure_each
from transformers import AutoModelForCausalLM

BATCH = 4
MEAN_TOKENS = 210  # the results give 4,198,051 tokens for 20,000 samples


def batch_of(tokens, padded):
    ids = torch.randint(128_000, (BATCH, tokens))
    mask = torch.ones_like(ids)
    mask[1:, tokens - padded :] = 0
    return {"input_ids": ids.cuda(), "attention_mask": mask.cuda()}


def measure(longest, trainable, method=None, lora_fa=False, **options):
    model = AutoModelForCausalLM.from_pretrained(
        os.environ["WEIGHTS"], device_map="cuda", dtype=torch.bfloat16
    )
    if method:
        model = peft.get_peft_model(model, peft.get_peft_config({"peft_type": method, **options}))
    if lora_fa:
        optimizer = create_lorafa_optimizer(model, options["r"], options["lora_alpha"], lr=1e-4)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.1)
    found = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    if found != trainable:
        raise SystemExit(f"{found:,} parameters are trained, and the published run had {trainable:,}.")
    if method:
        # The recipe evaluates the base model here. Leaving the block unfreezes LoRA-FA's A matrices.
        with model.disable_adapter():
            pass
    model.train()

    # As in the recipe, a step's outputs stay alive through the next step's forward pass.
    for step, tokens in enumerate([MEAN_TOKENS, MEAN_TOKENS, longest], start=1):
        batch = batch_of(tokens, padded=8)
        optimizer.zero_grad()
        outputs = model(**batch, labels=batch["input_ids"].clone(), num_items_in_batch=BATCH * tokens)
        outputs.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step == 2:
            torch.cuda.empty_cache()
    return torch.cuda.max_memory_reserved()


if __name__ == "__main__":
    measure_each(measure)
