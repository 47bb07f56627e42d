"""Trains with busy threads beside it, until a file exists or for some steps. Usage: undisturbed.py FILE|STEPS

It prints its steps, a digest of all its losses, and what it would notice of a visitor.
"""

import gc
import hashlib
import os
import queue
import signal
import sys
import threading

import torch

torch.manual_seed(0)
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Dropout(0.1), torch.nn.Linear(128, 1))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
batches, is_over, digest = queue.Queue(4), threading.Event(), hashlib.sha256()


def load():
    generator = torch.Generator().manual_seed(1)
    while not is_over.is_set():
        batches.put(torch.randn(256, 64, generator=generator))


def churn():
    while not is_over.wait(0.001):
        sorted(str(number) for number in range(200))


def state():
    gc.collect(0)  # a visit postpones the next collection, and that ends with it
    hooks = (torch.nn.modules.module._global_forward_hooks, sys.gettrace(), sys.getprofile(), gc.callbacks)
    tasks = len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return repr((hooks, tasks, handlers, gc.get_threshold(), sys.getswitchinterval(), sys.excepthook))


threads = [threading.Thread(target=work) for work in (load, churn)]
for thread in threads:
    thread.start()
step, before = 0, None
while not (step == int(sys.argv[1]) if sys.argv[1].isdigit() else os.path.exists(sys.argv[1])):
    batch = batches.get()
    loss = (model(batch) - batch[:, :1]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    digest.update(repr(loss.item()).encode())
    if (step := step + 1) == 10:
        before = state()
        print("training", flush=True)
print(step, digest.hexdigest(), "unchanged" if state() == before else f"{before} became {state()}")
is_over.set()
while any(thread.is_alive() for thread in threads):
    while not batches.empty():
        batches.get()
