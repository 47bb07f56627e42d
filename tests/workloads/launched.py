"""A script for any launcher. Usage: launched.py leak|clean|crash|kill|exit STEPS [WIDTH]"""

import os
import signal
import sys

import torch
import torch.distributed as dist

habit, steps, width = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 16
device = "cuda" if torch.cuda.is_available() else "cpu"
if "RANK" in os.environ:
    dist.init_process_group("gloo")
model = torch.nn.Linear(64, 64, device=device)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
kept = []
for step in range(steps):
    output = model(torch.empty(width, 64, device=device).zero_())
    output.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if habit == "leak":
        kept.append(output.detach())
    if step == 50 and os.environ.get("RANK", "1") == "1":
        if habit == "crash":
            raise ValueError("bad label")
        if habit == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
    if dist.is_initialized():
        dist.barrier()
if dist.is_initialized():
    dist.destroy_process_group()
sys.exit(3 if habit == "exit" else 0)
