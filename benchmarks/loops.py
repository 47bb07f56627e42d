"""A training loop that runs in bursts, bare or under `memleak.check`.

It waits for a line before each burst and prints the burst's seconds, so that two loops can take turns
and a change in the machine's speed hits both alike.
"""

import argparse
import os
import sys
import time

import torch
from torch import nn


def training_step(model, inputs):
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def mlp():
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    return training_step(model, torch.randn(32, 64))


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return training_step(nn.TransformerEncoder(layer, 2), torch.randn(4, 64, 128))


def empty():
    return lambda: None


def in_bursts(step, size):
    taken, started = 0, None

    def paced():
        nonlocal taken, started
        if taken % size == 0:
            if started is not None:
                print(time.perf_counter() - started, flush=True)
            sys.stdin.readline()
            started = time.perf_counter()
        taken += 1
        step()

    return paced


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["mlp", "transformer", "empty"])
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--burst", type=int, required=True)
    parser.add_argument("--objects", type=int, default=0, help="live objects that set-up leaves behind")
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    ballast = [[] if index % 10 else torch.zeros(1) for index in range(options.objects)]
    step = globals()[options.workload]()
    for _ in range(5):
        step()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # cores differ in speed, so all loops share one
    paced = in_bursts(step, options.burst)
    if options.check:
        import memleak

        memleak.check(paced, device="cpu", steps=options.steps + 1, warmup=0).raise_for_findings()
    else:
        for _ in range(options.steps + 1):
            paced()
    del ballast


if __name__ == "__main__":
    main()
