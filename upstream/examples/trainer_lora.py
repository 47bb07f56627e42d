"""Fine-tune a small GPT-2 with transformers' Trainer and a peft LoRA adapter. It knows nothing of memleak."""

import argparse
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

VOCABULARY = 256
LENGTH = 16
BATCH = 4


class KeepOutputs(TrainerCallback):
    """Collects the logits of every training batch, for a metric that is never computed."""

    def __init__(self):
        self.logits = []

    def on_train_begin(self, args, state, control, model, **kwargs):
        model.register_forward_hook(self.keep)

    def keep(self, module, inputs, outputs):
        if module.training:
            self.logits.append(outputs.logits.detach().clone())


def texts(count):
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(VOCABULARY, (count, LENGTH))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep-outputs", action="store_true")
    options = parser.parse_args()

    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=LENGTH,
        n_embd=32,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    lora = LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            output_dir=folder,
            num_train_epochs=6,
            per_device_train_batch_size=BATCH,
            eval_strategy="epoch",
            save_strategy="no",
            report_to="none",
        )
        Trainer(
            get_peft_model(GPT2LMHeadModel(config), lora),
            arguments,
            train_dataset=texts(50 * BATCH),
            eval_dataset=texts(32),
            callbacks=[KeepOutputs()] if options.keep_outputs else [],
        ).train()


if __name__ == "__main__":
    main()
