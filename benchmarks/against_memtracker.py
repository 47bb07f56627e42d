"""Times the breakdown of one step of an 8B Llama with LoRA. Its argument is `memleak` or `memtracker`."""

import json
import sys
import time

import llama
import torch
from torch import nn
from torch.nn import functional as F

import memleak

ROUNDS = 3
RANK = 16


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a = nn.Linear(base.in_features, RANK, bias=False)
        self.b = nn.Linear(RANK, base.out_features, bias=False)

    def forward(self, hidden):
        return self.base(hidden) + self.b(self.a(hidden))


def mem_tracker():
    """Return torch's MemTracker, mended for frozen parameters, on which its gradient hooks raise."""
    from torch.distributed._tools.mem_tracker import MemTracker

    class Tracker(MemTracker):
        def _track_module_params_and_buffers(self, module, install_grad_hooks=True):
            is_trained = all(weight.requires_grad for weight in module.parameters())
            return super()._track_module_params_and_buffers(module, install_grad_hooks and is_trained)

    return Tracker()


def training():
    *shape, batch, positions, dtype = llama.SIZES["8b"]
    torch.set_default_dtype(dtype)
    with torch.device("cuda"):
        model = llama.Llama(*shape).requires_grad_(False)
        for block in model.blocks:
            block.query, block.value = Lora(block.query), Lora(block.value)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])

    def step():
        tokens = torch.randint(shape[0], (batch, positions), device="cuda")
        F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return model, optimizer, step


def best_of(explain):
    seconds = []
    for _ in range(ROUNDS):
        start = time.process_time()
        rise = explain()
        seconds.append(time.process_time() - start)
    return {"seconds": min(seconds), "rise": rise}


def with_memleak():
    _, _, step = training()

    def explain():
        with memleak.measure("cuda", breakdown=True) as usage:
            step()
        return usage.breakdown.bytes

    return best_of(explain)


def with_memtracker():
    def explain():
        tracker = mem_tracker()
        tracker.track_external(model, optimizer)
        before = tracker.get_tracker_snapshot()[torch.device("cuda:0")]["Total"]
        with tracker:
            step()
        return tracker.get_tracker_snapshot("peak")[torch.device("cuda:0")]["Total"] - before

    with torch._subclasses.FakeTensorMode():
        model, optimizer, step = training()
        return best_of(explain)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps({"memleak": with_memleak, "memtracker": with_memtracker}[sys.argv[1]]()))
