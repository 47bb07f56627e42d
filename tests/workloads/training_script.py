"""An ordinary training script. Its arguments switch on the habits that `watch` has to cope with."""

import os
import signal
import sys
import time

HABITS = set(sys.argv[1:])
os.environ["OMP_NUM_THREADS"] = "1"

import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.data import DataLoader, Dataset  # noqa: E402


class Samples(Dataset):
    def __len__(self):
        return 240

    def __getitem__(self, index):
        return nn.Tanh()(torch.full((16,), index / 240))


class Head(nn.Linear):
    pass


def train_batch(model, batch):
    outputs = model(batch)
    nn.MSELoss()(outputs, batch).backward()
    return outputs.detach()


def main():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), Head(16, 16))
    optimizers = {p: torch.optim.SGD([p], lr=0.01) for p in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters() if "in-backward" in HABITS else ():
        parameter.register_post_accumulate_grad_hook(update)
    context = next(iter(HABITS & {"fork", "spawn"}), None)
    workers = {"num_workers": 1, "multiprocessing_context": context, "persistent_workers": context == "spawn"}
    loader = DataLoader(Samples(), batch_size=4, **workers if context else {})
    kept, step = [], 0
    with torch.no_grad():
        for batch in [torch.zeros(4, 16)] * 50:
            model(batch)
    compiled = torch.compile(lambda batch: model(batch), backend="eager") if "compile" in HABITS else model
    for _ in range(3):
        epoch_outputs = []
        for batch in loader:
            outputs = train_batch(compiled, batch)
            for optimizer in () if "in-backward" in HABITS else optimizers.values():
                optimizer.step()
                optimizer.zero_grad()
            epoch_outputs.append(outputs + 0)
            step += 1
            if "leak" in HABITS:
                kept.append(torch.zeros(3001))
            if "by-hand" in HABITS and step % 2 == 0:
                __import__("memleak").step()
            if step == 170:
                misbehave()
        del epoch_outputs
        with torch.no_grad():
            scores = [model(torch.zeros(64, 16)) for _ in range(10)]
    if "save" in HABITS:
        os.chdir("saves")
        torch.save(torch.zeros(100_000)[:10], "slice.pt")
    print(
        __name__, sys.argv, torch.get_num_threads(), signal.getsignal(signal.SIGTERM), scores[0].sum().item()
    )


def misbehave():
    if "raise" in HABITS:
        raise ValueError("a bad batch")
    if "exit" in HABITS:
        sys.exit(7)
    if "ctrl-c" in HABITS:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.raise_signal(signal.SIGINT)
    if "oom" in HABITS:
        torch.empty(2**60, dtype=torch.uint8)
    if "hang" in HABITS:
        time.sleep(600)


if __name__ == "__main__":
    main()
