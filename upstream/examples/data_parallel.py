"""Train under DDP or FSDP2, as a script for torchrun."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 100)).to(device)
if sys.argv[1] == "ddp":
    model = DistributedDataParallel(model, device_ids=[device])
else:
    for module in (model[0], model[2], model):
        fully_shard(module)
optimizer = torch.optim.Adam(model.parameters())

predictions = []
for _ in range(200):
    outputs = model(torch.randn(16, 32, device=device))
    nn.functional.cross_entropy(outputs, torch.randint(100, (16,), device=device)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if "--keep-outputs" in sys.argv:
        predictions.append(outputs.detach().clone())
dist.destroy_process_group()
