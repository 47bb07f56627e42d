"""Jobs whose bytes mislead. Run it as `survival.py FUNCTION [leak]`."""

import copy
import mmap
import random
import sys

import numpy as np
import torch
from torch import nn

LEAKS = "leak" in sys.argv
torch.set_num_threads(1)
random.seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def train(steps=1, rows=4):
    for _ in range(steps):
        output = model(torch.ones(rows, 16, device=device))
        output.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return output.detach()


def sorted_lengths():
    seen = torch.zeros(0, device=device)
    for rows in sorted(random.randint(1, 400) for _ in range(200)):
        output = train(rows=rows)
        if LEAKS:
            seen = torch.cat([seen, output[0, :1]])


def sorted_arrays():
    audio = np.zeros(0)
    for step in range(300):
        audio = np.append(audio, np.random.rand(500)) if LEAKS else np.random.rand(500 * (step + 1))
        train()


def sweep():
    for width in range(32, 257, 32):
        trial = nn.Linear(16, width).to(device)
        adam = torch.optim.Adam(trial.parameters())
        for _ in range(30):
            trial(torch.ones(4, 16, device=device)).sum().backward()
            adam.step()


def sweep_of_layers():
    """MKL takes a buffer for some of the new shapes, at uneven intervals."""
    scores = []
    for width in range(32, 321, 32):
        trial = nn.Sequential(nn.Embedding(100, width), nn.Linear(width, 100))
        adam = torch.optim.AdamW(trial.parameters())
        for _ in range(60):
            trial(torch.randint(100, (8, 16))).sum().backward()
            adam.step()
        if LEAKS:
            scores.append(bytearray(64_000 * (1 + width % 5)))


def uneven_epochs():
    seen = torch.zeros(0, device=device)
    for _ in range(7):
        train(random.randint(40, 60))
        seen = torch.cat([seen, torch.zeros(random.randint(2000, 3000), device=device)])


def last_epochs():
    last = []
    for _ in range(8):
        train(30)
        last = [*last[0 if LEAKS else -4 :], copy.deepcopy(model.state_dict())]


def stages():
    def first():
        outputs = []
        for _ in range(300):
            outputs.append(train())

    first()
    train(40)


def validation():
    def validate():
        total = 0
        with torch.set_grad_enabled(LEAKS):
            for _ in range(12):
                total = total + model(torch.ones(64, 16, device=device)).square().mean()
        return total.item()

    for _ in range(3):
        train(20)
        validate()


def rollouts():
    """Its graphs pile up too, but each has its backward pass."""
    for step in range(50):
        scores = [model(torch.ones(16, device=device)).sum() for _ in range(3 + step * 7 % 20)]
        torch.stack(scores).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def gathering():
    def evaluate():
        predictions = []
        with torch.no_grad():
            for _ in range(40):
                predictions.append(model(torch.ones(2048, 16, device=device)))

    for _ in range(3):
        train(20)
        evaluate()


def resumed():
    loaded = {"weights": torch.ones(2**22, device=device)}
    data = torch.ones(2**18, 16, device=device)
    for step in range(40):
        data[step].sum()
        train()
    return loaded


def replay():
    frames = mmap.mmap(-1, 2**41 if LEAKS else 2**30, mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    for _ in range(300):
        frames.write(bytes(2**17))
        train()


def mappings():
    opened = []
    for _ in range(300):
        opened.append(mmap.mmap(-1, 2**17, mmap.MAP_PRIVATE))
        opened[-1].write(bytes(2**17))
        train()


def previews():
    rendered = {}
    for epoch in range(8):
        train(150)
        rendered[epoch] = bytes(1_000_000)


globals()[sys.argv[1]]()
