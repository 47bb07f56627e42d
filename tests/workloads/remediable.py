"""Training scripts, which any further arguments edit by hand as the line of that remedy says."""

import contextlib
import os
import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

EDITS = sys.argv[2:]
if "expandable-segments" in EDITS:
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")


def only_if(edit, make):
    return make() if edit in EDITS else contextlib.nullcontext()


def offloading():
    return only_if("offload-activations", lambda: torch.autograd.graph.save_on_cpu(pin_memory=True))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(2048, 8192), nn.GELU(), nn.Linear(8192, 2048)) for _ in range(4))
        self.blocks, self.head = nn.ModuleList(blocks), nn.Linear(2048, 8192)

    def forward(self, x):
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if "checkpointing" in EDITS else block(x))
        return self.head(x)


def optimizer_for(model):
    if "8bit-optimizer" in EDITS:
        import bitsandbytes

        return bitsandbytes.optim.AdamW8bit(model.parameters())
    return torch.optim.AdamW(model.parameters(), fused="fused-optimizer" in EDITS or None)


def plain():
    with torch.device("cuda"):
        model = Model()
    if "shard" in EDITS:
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("nccl")
        for module in (*model.blocks, model):
            fully_shard(module)
    optimizer = optimizer_for(model)
    for _ in range(6):
        x, y = torch.randn(4096, 2048, device="cuda"), torch.zeros(4096, dtype=torch.long, device="cuda")
        with offloading(), only_if("bf16", lambda: torch.autocast("cuda", dtype=torch.bfloat16)):
            logits = model(x)
            loss = nn.functional.cross_entropy(logits, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if "release" in EDITS:
            optimizer.zero_grad()
            del logits, loss


def trainer():
    lines = {
        "fused-optimizer": {"optim": "adamw_torch_fused"},
        "checkpointing": {"gradient_checkpointing": True},
        "bf16": {"bf16": True},
        "8bit-optimizer": {"optim": "adamw_bnb_8bit"},
        "shard": {"fsdp": True, "fsdp_config": {"version": 2}},
    }
    options = {
        "optim": "adamw_torch",
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "save_strategy": "no",
    }
    for edit in EDITS:
        options |= lines.get(edit, {})
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 4, "vocab_size": 2048}
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(**sizes))
    data = [{"input_ids": torch.arange(1024), "labels": torch.arange(1024)}] * 32
    with offloading():
        Trainer(model, TrainingArguments("out", report_to=[], **options), train_dataset=data).train()


def lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            with torch.device("cuda"):
                self.model = Model()

        def configure_model(self):
            from torch.distributed.fsdp import fully_shard

            for module in (*self.model.blocks, self.model) if "shard" in EDITS else ():
                fully_shard(module)

        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return optimizer_for(self)

        def on_train_batch_end(self, *_):
            if "release" in EDITS:
                self.zero_grad()

    options = {"max_steps": 6, "logger": False, "enable_checkpointing": False}
    if "shard" in EDITS:
        strategy = lightning.pytorch.strategies.ModelParallelStrategy(int(os.environ["WORLD_SIZE"]), 1)
        options |= {"strategy": strategy, "num_nodes": int(os.environ["WORLD_SIZE"])}
    precision = "bf16-mixed" if "bf16" in EDITS else None
    with offloading():
        lightning.Trainer(precision=precision, **options).fit(
            Task(), torch.utils.data.DataLoader([torch.zeros(4096, 2048)] * 8, None)
        )


globals()[sys.argv[1]]()
