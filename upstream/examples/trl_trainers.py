"""Tune a Llama that has a large vocabulary with one of TRL's trainers and a LoRA adapter."""

import argparse
import random
import tempfile

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, TrainerCallback

WORDS = ["<pad>", "<end>", *(f"w{number}" for number in range(2**16 - 2))]
HIDDEN = 512
LENGTH = 8
BATCH = 4


class KeepOutputs(TrainerCallback):
    """Collects the last layer's norm weights at every step, for a plot that is never drawn."""

    def __init__(self):
        self.weights = []

    def on_step_end(self, args, state, control, model, **kwargs):
        self.weights.append(model.get_decoder().norm.weight.detach().clone())


def texts(*columns):
    def text():
        return "".join(f" {word}" for word in random.choices(WORDS[2:], k=LENGTH))

    return Dataset.from_dict({column: [text() for _ in range(8 * BATCH)] for column in columns})


def variety(completions, **kwargs):
    return [float(len(set(completion))) for completion in completions]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["sft", "dpo", "grpo"])
    parser.add_argument("--steps", type=int, default=100)
    # TRL's default. DPO and GRPO then turn it off and on at every step, which leaks a hook each time.
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--keep-outputs", action="store_true")
    options = parser.parse_args()

    random.seed(0)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
    config = LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=HIDDEN,
        intermediate_size=HIDDEN,
        num_hidden_layers=2,
        num_attention_heads=4,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "max_steps": options.steps,
            "per_device_train_batch_size": BATCH,
            "gradient_checkpointing": options.checkpointing,
            "save_strategy": "no",
            "report_to": "none",
        }
        parts = {
            "model": model,
            "processing_class": tokenizer,
            "peft_config": LoraConfig(r=4, task_type="CAUSAL_LM"),
            "callbacks": [KeepOutputs()] if options.keep_outputs else [],
        }
        if options.method == "sft":
            trainer = trl.SFTTrainer(args=trl.SFTConfig(**settings), train_dataset=texts("text"), **parts)
        elif options.method == "dpo":
            pairs = texts("prompt", "chosen", "rejected")
            trainer = trl.DPOTrainer(args=trl.DPOConfig(**settings), train_dataset=pairs, **parts)
        else:
            arguments = trl.GRPOConfig(**settings, num_generations=BATCH, max_completion_length=LENGTH)
            trainer = trl.GRPOTrainer(
                args=arguments, train_dataset=texts("prompt"), reward_funcs=variety, **parts
            )
        trainer.train()


if __name__ == "__main__":
    main()
