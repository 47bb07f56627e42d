"""An ordinary GPU training script, with one common mistake. It knows nothing of memleak."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=8)
batch_size, words, width = parser.parse_args().batch_size, 32_000, 1024

with torch.device("cuda"):
    embed, head = nn.Embedding(words, width), nn.Linear(width, words)
    blocks = nn.Sequential(*(nn.TransformerEncoderLayer(width, 16, batch_first=True) for _ in range(4)))
model = nn.Sequential()
model.embed, model.blocks, model.head = embed, blocks, head
optimizer = torch.optim.AdamW(model.parameters())

samples = []
for _ in range(40):
    tokens = torch.randint(words, (batch_size, 512), device="cuda")
    with torch.autocast("cuda"):
        logits = model(tokens)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    samples.append(logits[0, -1].detach())
