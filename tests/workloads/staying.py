"""Workloads that do not grow, and leave memory behind or do not."""

import functools

import torch

import memleak

SCRATCH, MASKS = {}, {}


class Model(torch.nn.Linear):
    @functools.lru_cache(maxsize=4)  # noqa: B019
    def scale(self, length):
        return length**-0.5


@memleak.scenario
def dropped(device):
    model = torch.nn.Linear(1024, 512, bias=False, device=device)
    return lambda: model(torch.ones(1024, device=device))


@memleak.scenario
def pinned_by_a_cache(device):
    model = Model(1024, 512, bias=False, device=device)
    return lambda: model(torch.ones(1024, device=device)) * model.scale(8)


@memleak.scenario(expect=["limit:retained_bytes"], limits={"retained_bytes": 0})
def scratch(device):
    while True:
        SCRATCH["last"] = torch.zeros(3001, device=device)
        yield


@memleak.scenario
def few_keys(device):
    while True:
        for length in range(1, 21):
            if length not in MASKS:
                MASKS[length] = torch.ones(length, length, device=device)
            yield


@memleak.scenario
def freed_on_closing(device):
    SCRATCH["buffer"] = torch.zeros(2**20, device=device)
    try:
        while True:
            yield
    finally:
        SCRATCH.clear()
