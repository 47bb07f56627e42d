"""A leaking script that says when it has trained for a while, and then does as its arguments say."""

import ctypes
import multiprocessing
import os
import signal
import sys
import time

import torch

HABITS = set(sys.argv[1:])
received = []

if "handles" in HABITS:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda number, _: received.append(number))
if "child" in HABITS:
    multiprocessing.get_context("fork").Process(target=lambda: (os.setsid(), time.sleep(600))).start()

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
kept = []
for _ in range(1500):
    optimizer.zero_grad()
    model(torch.ones(4)).backward()
    optimizer.step()
    kept.append(torch.zeros(3001))

print(os.getpid(), flush=True)
if "segfault" in HABITS:
    ctypes.string_at(0)
if "deadlock" in HABITS:
    ctypes.PyDLL(None).sleep(600)  # with the GIL in hand
while not received:
    time.sleep(0.01)
time.sleep(0.5)  # a second delivery would come within this
print(*(signal.Signals(number).name for number in received))
