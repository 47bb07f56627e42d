"""What a torchtune recipe is given in place of Llama's tokenizer, the Alpaca data set and a log file."""

import random
from dataclasses import dataclass

import torch
from torchtune.datasets import PackedDataset

STEPS = 3  # the optimizer has its state from the second on


class Measured(Exception):
    def __init__(self, peak):
        self.peak = peak


@dataclass
class Tokenizer:
    path: str
    max_seq_len: int
    pad_id: int = 128_004


def samples(tokenizer, packed):
    """Short instructions. Packed, every batch has the full length, whatever theirs."""
    generator = random.Random(0)
    texts = (generator.choices(range(128_000), k=generator.randrange(50, 200)) for _ in range(500))
    found = [{"tokens": text, "labels": text} for text in texts]
    return PackedDataset(found, max_seq_len=tokenizer.max_seq_len) if packed else found


class Logger:
    def __init__(self, log_dir):
        pass

    def log_config(self, config):
        pass

    def log_dict(self, logged, step):
        if step == STEPS:
            raise Measured(round(logged["peak_memory_active"] * 2**30))


def fused_adamw(parameters, lr):
    """The README does not name its optimizer. Its baseline has no room for the unfused one's 6 GiB."""
    return torch.optim.AdamW(parameters, lr, fused=True)
