"""Data-parallel training in which rank 1 goes wrong, as workloads and as a script for torchrun."""

import itertools
import os
import signal
import sys
import time

import torch
import torch.distributed as dist


def _train(fault):
    dist.init_process_group("gloo")
    model, kept = torch.nn.Linear(8, 8), []
    for step in itertools.count():
        model(torch.zeros(2, 8)).sum().backward()
        dist.all_reduce(model.weight.grad)
        if dist.get_rank() == 1:
            if fault == "leak":
                kept.append(torch.zeros(3001))
            elif step == 20:
                _FAULTS[fault]()
        yield


_FAULTS = {
    "raise": lambda: 1 / 0,
    "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "vanish": lambda: os._exit(0),
    "hang": lambda: time.sleep(600),
}


def leaks():
    return _train("leak")


def raises():
    return _train("raise")


def dies():
    return _train("die")


def vanishes():
    return _train("vanish")


def hangs():
    return _train("hang")


if __name__ == "__main__":
    for _ in itertools.islice(_train(sys.argv[1]), 80):
        pass
    time.sleep(0.5)  # torch 2.6 can deadlock here while gloo's thread still holds the last tensor
    dist.destroy_process_group()
