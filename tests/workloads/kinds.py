"""Leaks and look-alikes beyond the corpus."""

import atexit
import collections
import copy
import ctypes
import functools
import gc
import io
import itertools
import math
import mmap
import random

import torch

import memleak

KEPT = []


class Holder:
    def __repr__(self):
        raise AssertionError("the diagnosis called __repr__")

    def __len__(self):
        raise AssertionError("the diagnosis called __len__")


@memleak.scenario(expect=["growth:tensor"])
def bare_storage(device):
    storages = []
    while True:
        storages.append(torch.zeros(256, device=device).untyped_storage())
        yield


@memleak.scenario(expect=["growth:tensor"])
def every_25th(device):
    for step in itertools.count():
        if step % 25 == 0:
            KEPT.append(torch.zeros(1000, device=device))
        yield


@memleak.scenario(expect=["growth:tensor"])
def square_root(device):
    for step in itertools.count():
        if math.isqrt(step) ** 2 == step:
            KEPT.append(torch.zeros(1000, device=device))
        yield


@memleak.scenario(expect=["growth:tensor"])
def starts_at_120(device):
    for step in itertools.count():
        if step > 120:
            KEPT.append(torch.zeros(1, device=device))
        yield


@memleak.scenario(expect=["growth:tensor"])
def lengthens_under_noise(device):
    history = torch.zeros(0, device=device)
    while True:
        _batch = torch.zeros(random.randint(1, 2**18), device=device)
        history = torch.cat([history, torch.zeros(256, device=device)])
        yield


@memleak.scenario(expect=["growth:tensor"])
def attached_total(device):
    meter = Holder()
    meter.total = 0
    weight = torch.ones(64, device=device, requires_grad=True)

    def step():
        meter.total += weight.exp().sum()

    return step


@memleak.scenario(expect=["growth:tensor"])
def ends_by_itself(device):
    outputs = []
    for _ in range(60):
        outputs.append(torch.zeros(100, device=device))
        yield


@memleak.scenario(expect=["growth:tensor"])
def one_per_epoch(device):
    for _ in itertools.count():
        predictions = []
        for _ in range(150):
            predictions.append(torch.zeros(1000, device=device))
            yield
        KEPT.append(torch.stack(predictions).mean())


@memleak.scenario(expect=["growth:python"])
def large_bytes():
    log = []
    return lambda: log.append(bytes(10_000))


@memleak.scenario(expect=["growth:python"], strict=True)
def growing_string():
    holder = Holder()
    holder.text = ""

    def step():
        holder.text += "x" * 1000

    return step


@memleak.scenario(expect=["growth:native"], steps=64)
def shared_memory():
    while True:
        KEPT.append(mmap.mmap(-1, 65536))
        KEPT[-1][0] = 1
        yield


@memleak.scenario(expect=["growth:tensor", "growth:python"], steps=128)
def two_causes(device):
    blobs = []
    while True:
        KEPT.append(torch.zeros(10, device=device))
        blobs.append(bytes(200_000))
        yield


@memleak.scenario(expect=["growth:tensor"], steps=64)
def copies_the_model(device):
    model, snapshots = torch.nn.Linear(10, 10, bias=False).to(device), []
    return lambda: snapshots.append(copy.deepcopy(model.state_dict()))


@memleak.scenario(expect=["growth:tensor"], steps=300)
def registers_buffers(device):
    model = torch.nn.Module()
    for step in itertools.count():
        model.register_buffer(f"seen{step}", torch.zeros(10, device=device))
        yield


@memleak.scenario(expect=["growth:tensor"], steps=64)
def registers_at_exit(device):
    def step():
        total = torch.zeros(10, device=device)
        atexit.register(lambda: total.sum())

    return step


@memleak.scenario(expect=["growth:tensor"], steps=64)
def many_loops_through_cpp(device):
    while True:
        leaves = [torch.ones(10, device=device, requires_grad=True) for _ in range(200)]
        for leaf in leaves:
            leaf.grad = leaf.sum().expand(10)
        yield


@memleak.scenario(expect=["growth:graph"], steps=64)
def attached_losses(device):
    weight, losses = torch.ones(64, device=device, requires_grad=True), []
    while True:
        losses.append(weight.exp().sum())
        losses[-1].backward()
        yield


@memleak.scenario(expect=["growth:tensor"], steps=64)
def keeps_futures(device):
    pending = []
    while True:
        pending.append(torch.futures.Future())
        pending[-1].set_result(torch.zeros(10, device=device))
        yield


@memleak.scenario(expect=["growth:python"], steps=256)
def wraps_buffers():
    batches = []
    return lambda: batches.append(torch.frombuffer(bytearray(100_000), dtype=torch.uint8))


@memleak.scenario(expect=["growth:python"])
def writes_to_memory():
    log = io.BytesIO()
    return lambda: log.write(bytes(2000))


@memleak.scenario(expect=["growth:native"], steps=256)
def mallocs_among_temporaries(device):
    model, libc = (
        torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(8))).to(device),
        ctypes.CDLL(None),
    )

    def step():
        loss = model(torch.zeros(4, device=device)).sum()
        libc.malloc(1000)
        loss.backward()

    return step


@memleak.scenario(expect=["cycle"])
def object_cycle(device):
    def step():
        node = Holder()
        node.itself = node
        node.payload = torch.zeros(500, device=device)

    return step


@memleak.scenario(expect=["cycle"], steps=64)
def class_per_step(device):
    def step():
        batch = torch.zeros(500, device=device)

        class Local:
            def size(self):
                return len(batch)

    return step


@memleak.scenario(expect=["growth:checkpoint"], steps=64)
def checkpoint_grows(tmp_path):
    for step in itertools.count():
        torch.save({"seen": torch.zeros(256 * step)}, tmp_path / f"step-{step}.pt")
        yield


@memleak.scenario(steps=64)
def checkpoint_steady(tmp_path):
    weights = torch.zeros(4096)  # made once, since torch 2.6 leaves what it saves in a cycle
    for step in itertools.count():
        torch.save({"weights": weights, "step": step}, tmp_path / f"step-{step}.pt")
        with (tmp_path / "train.log").open("a") as log:
            log.write("a line of the log\n" * 20)
        yield


@memleak.scenario
def collects_its_cycles(device):
    step = object_cycle(device)
    for _ in range(40):
        step()
        gc.collect()
        yield


@memleak.scenario
def manual_window_of_700(device):
    while True:
        KEPT.append(torch.zeros(100, device=device))
        del KEPT[:-700]
        yield


@memleak.scenario
def deque_of_3000(device):
    window = collections.deque(maxlen=3000)
    return lambda: window.append(torch.zeros(100, device=device))


@memleak.scenario
def lru_cache_of_2000():
    record = functools.lru_cache(maxsize=2000)(lambda key: {"key": str(key), "values": [key] * 20})
    keys = itertools.count()
    return lambda: record(next(keys))


@memleak.scenario
def high_water(device):
    workspace = torch.zeros(0, device=device)
    while True:
        size = random.randint(1, 2**16)
        if size > len(workspace):
            workspace = torch.zeros(size, device=device)
        yield


@memleak.scenario
def single_late_allocation(device):
    for step in itertools.count():
        if step == 100:
            KEPT.append(torch.zeros(2**18, device=device))
        yield


@memleak.scenario
def logs_three_numbers(device):
    losses, rates, norms = [], [], []
    while True:
        for log in (losses, rates, norms):
            log.append(torch.rand((), device=device).item())
        yield


@memleak.scenario
def convolves_varying_lengths(device):
    layer = torch.nn.Conv1d(8, 8, 5).to(device)
    while True:
        torch.nn.functional.gelu(
            layer(torch.randn(2, 8, random.randint(16, 400), device=device))
        ).sum().backward()
        yield


def huge_deque(device):
    window = collections.deque(maxlen=10**8)
    return lambda: window.append(torch.zeros(2**12, device=device))


def exact(device):
    _weights = torch.zeros(1000, device=device)
    while True:
        torch.zeros(5000, device=device)
        KEPT.append(torch.ones(3001, device=device))
        yield


def offloads(device):
    while True:
        KEPT.append(torch.ones(100, device=device).cpu())
        yield
