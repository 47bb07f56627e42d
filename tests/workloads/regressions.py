"""Ordinary regressions at a batch of 2, where the optimizer sets the peak. CHANGED=1 brings each about."""

import copy
import itertools
import os

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import memleak

CHANGED = os.environ.get("CHANGED") == "1"
WIDTH = 128


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).relu())


class Model(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(4)), nn.Linear(WIDTH, WIDTH)
        self.recomputes = recomputes

    def forward(self, hidden):
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False) if self.recomputes else block(hidden)
        return self.head(hidden)


class Teacher(Model):
    pass


def batch_for(model, length=16):
    return model.head.weight.new_ones(2, length, WIDTH)


def step_of(model, optimizer=None, length=16, set_to_none=True):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())

    def step(target=0):
        (model(batch_for(model, length)) - target).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)

    return step


@memleak.scenario
def no_checkpointing(device):
    model = Model(recomputes=not CHANGED).to(device)
    step = step_of(model)
    for number in itertools.count():
        step()
        if number % 8 == 7:  # an evaluation that takes more than the training does
            with torch.no_grad():
                model(batch_for(model, 128))
        yield


@memleak.scenario
def teacher_with_gradients(device):
    model, teacher = Model().to(device), Teacher().to(device)
    step = step_of(model)
    while True:
        with torch.set_grad_enabled(CHANGED):
            step_with = teacher(batch_for(model))
        step(step_with)
        yield


@memleak.scenario
def validation_with_a_graph(device):
    model = Model().to(device)
    step = step_of(model)
    for number in itertools.count():
        step()
        if number % 8 == 7:
            with torch.set_grad_enabled(CHANGED):
                model(batch_for(model, 48))
        yield


@memleak.scenario
def float32(device):
    return step_of(Model().to(device, torch.float32 if CHANGED else torch.bfloat16))


@memleak.scenario
def second_copy(device):
    model = Model().to(device)
    step = step_of(model)
    step.average = copy.deepcopy(model) if CHANGED else None
    return step


@memleak.scenario
def kept_batch(device):
    model = Model().to(device)
    step = step_of(model)
    while True:
        step()
        model.last = batch_for(model) if CHANGED else None
        yield


@memleak.scenario
def amsgrad(device):
    model = Model().to(device)
    return step_of(model, torch.optim.AdamW(model.parameters(), amsgrad=CHANGED))


@memleak.scenario
def unfrozen(device):
    model = Model().to(device)
    model.blocks.requires_grad_(CHANGED)
    return step_of(model)


@memleak.scenario
def padded_to_the_longest(device):
    return step_of(Model().to(device), length=32 if CHANGED else 16)


@memleak.scenario
def gradients_that_stay(device):
    return step_of(Model().to(device), set_to_none=not CHANGED)
