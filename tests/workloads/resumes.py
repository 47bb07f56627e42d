"""Resumes from last.pt, trains a model too large for the emulator to compute, and saves in several ways."""

import atexit
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def save(model):
    state = {name: value.cpu() for name, value in model.state_dict().items()}
    torch.save(state, "last.pt")
    assert torch.load("last.pt").keys() == state.keys()
    older = sorted(Path("out").glob("checkpoint-*"))
    (latest := Path("out", f"checkpoint-{len(older) + 7}")).mkdir(parents=True, exist_ok=True)
    save_file(state, latest / "model.safetensors")
    save_file(state, "out/best.safetensors")
    assert load_file("out/best.safetensors").keys() == state.keys()
    for folder in set(older) - {latest}:
        shutil.rmtree(folder)
    subprocess.run("echo saved >> train.log; echo 1 > new.csv", shell=True, check=True)


def train(device="cuda", size=2**24 + 1):
    model = torch.nn.Linear(4, 4).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.ones(size, device=device).sum()
    save(model)
    while True:
        model(torch.ones(4, device=device)).sum().backward()
        optimizer.step()
        yield model


if __name__ == "__main__":
    for _, model in zip(range(300), train(size=8 if "exact" in sys.argv else 2**24 + 1), strict=False):  # noqa: B007
        pass
    if "at-exit" in sys.argv:
        atexit.register(torch.save, model.cpu(), "late.pt")
    if "killed" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    if "waits" in sys.argv:
        print(flush=True)
        signal.pause()
