"""Workloads with a size for `memleak fit` to vary. It is a script too, whose argument is a batch size."""

import sys

import torch

MIB = 1024**2


def train(device, batch_size=1):
    layers = [torch.nn.Linear(64, 8192), torch.nn.GELU(), torch.nn.Linear(8192, 64)]
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(torch.randn(batch_size, 128, 64, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def square(device, n):
    """Its peak is 4096 + 4 n² bytes."""
    kept = torch.empty(1024, device=device)
    return lambda: len(kept) + len(torch.empty(n, n, device=device))


def short_table(device, n):
    table = torch.zeros(10, device=device)
    return lambda: table[n].item()


def leaky(device, n):
    kept = []
    return lambda: kept.append(torch.empty(n * 1024, dtype=torch.uint8, device=device))


def skips_batches(device, n):
    def step():
        try:
            torch.empty(n * 20 * MIB, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            print("skipping a batch")

    return step


def host_only(n):
    return lambda: torch.zeros(n).sum().item()


def host_is_full(device, n):
    torch.zeros(1, device=device)
    raise MemoryError


def second_rank_needs_more(device, n):
    size = n * 20 * MIB * (1 + torch.distributed.get_rank())
    return lambda: torch.empty(size, dtype=torch.uint8, device=device).numel()


if __name__ == "__main__":
    step = train("cuda" if torch.cuda.is_available() else "cpu", int(sys.argv[1].removeprefix("--batch=")))
    while True:
        step()
