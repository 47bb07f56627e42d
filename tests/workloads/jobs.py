"""Whole jobs with phases, each inside a function. Run it as `jobs.py FUNCTION [leak]`."""

import sys
from collections import deque

import torch
from torch import nn

LEAKS = "leak" in sys.argv
torch.set_num_threads(1)
model = nn.Linear(16, 16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
kept = []


def train(steps=1):
    for _ in range(steps):
        model(torch.ones(4, 16)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def late():
    hard_examples = []
    for step in range(3000):
        train()
        if step >= 2200 and (LEAKS or step == 2500):
            hard_examples.append(torch.zeros(3001))


def epochs():
    class Tracker:
        best = []  # noqa: RUF012

    for _ in range(5):
        train(60)
        if not LEAKS:
            Tracker.best.clear()
        Tracker.best.append(torch.zeros(30_000))


def epochs_of_python_data():
    for _ in range(6):
        train(100)
        kept.append([float(number) for number in range(20_000)])


def score(batches):
    outputs = [model(torch.ones(50, 16)).detach() for _ in range(batches)]
    return torch.cat(outputs).mean().item()


def evaluation():
    train(200)
    for _ in range(300):
        output = model(torch.ones(50, 16))
        if LEAKS:
            kept.append(output.detach())


def evaluation_in_a_call():
    for _ in range(3):
        train(70)
        score(40)
    score(400)


def validation():
    def epoch():
        predictions = []
        for _ in range(int(sys.argv[3])):
            train()
            predictions.append(torch.ones(640))

    def validate():
        with torch.no_grad():
            outputs = [model(torch.ones(40, 16)) for _ in range(20)]
        return torch.cat(outputs)

    history = []
    for _ in range(int(sys.argv[2])):
        epoch()
        scores = validate()
        history.append(scores if LEAKS else scores.mean().item())


def late_peak():
    train(100)
    torch.zeros(2**20).sum()


def generation():
    def generate(tokens):
        cache = torch.zeros(0, 16)
        for _ in range(tokens):
            cache = torch.cat([cache, model(torch.ones(1, 16))])
        return cache

    with torch.no_grad():
        for tokens in (50, 120, 80, 200, 60, 150, 90, 300, 70, 110, 240, 400):
            answer = generate(tokens)
            if LEAKS:
                kept.append(answer)


def log():
    history = []
    for step in range(600):
        train()
        history.append({"step": step, "loss": step / 7, "rate": step / 9})


def hooks():
    layer = nn.Identity()
    for _ in range(int(sys.argv[2])):
        layer.register_forward_hook(lambda *_: None)
        train()


def window():
    recent = deque(maxlen=200)
    for _ in range(int(sys.argv[2])):
        output = torch.ones(1024)
        recent.append(output)
        train()


def window_of_losses():
    recent = deque(maxlen=20)
    for _ in range(200):
        batch = torch.ones(4096, 16)
        loss = model(batch).sum()
        loss.backward()
        optimizer.step()
        recent.append(loss)


def kept_losses():
    deep = nn.Sequential(*(nn.Linear(16, 16) for _ in range(20)))
    losses = []
    for _ in range(300):
        loss = deep(torch.ones(4, 16)).sum()
        loss.backward()
        optimizer.step()
        losses.append(loss)


globals()[sys.argv[1]]()
