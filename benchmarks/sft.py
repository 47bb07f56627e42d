"""A LoRA fine-tune of a model shaped like Llama 3 8B, under TRL's SFTTrainer. It downloads nothing."""

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

WORDS, POSITIONS = 128_256, 2048
words = Tokenizer(models.WordLevel({"<p>": 0, "<e>": 1}, "<p>"))
sizes = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "num_key_value_heads": 8}
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=WORDS, **sizes), dtype=torch.bfloat16)
options = {"per_device_train_batch_size": 1, "max_length": POSITIONS, "max_steps": 100, "bf16": True}
SFTTrainer(
    model=model,
    train_dataset=Dataset.from_dict({"input_ids": torch.randint(2, WORDS, (64, POSITIONS)).tolist()}),
    processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<p>", eos_token="<e>"),
    peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    args=SFTConfig("out", gradient_checkpointing=False, save_strategy="no", report_to="none", **options),
).train()
