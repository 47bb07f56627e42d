"""Scripts whose child processes leak or do not. Run it as `families.py FUNCTION [ARGUMENT]`."""

import multiprocessing
import subprocess
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset

kept = []


class Caching(Dataset):
    def __init__(self, length):
        self.length, self.decoded = length, {}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.decoded[index] = torch.zeros(3001)
        return index


class Texts(Dataset):
    def __init__(self, container):
        self.texts = container([b"%08d" % index * 128 for index in range(128_000)])

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return len(self.texts[index])


def train(batches):
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.01)
    for _ in batches:
        weight.sum().backward()
        optimizer.step()


def epochs(dataset, count=1, batch_size=2, **options):
    loader = DataLoader(dataset, batch_size, num_workers=2, collate_fn=list, **options)
    return (batch for _ in range(count) for batch in loader)


def loader(method):
    train(epochs(Caching(1200), multiprocessing_context=method))


def restarted():
    train(epochs(Caching(400), 6, multiprocessing_context="fork"))


def copying(kind):
    container = list if kind == "list" else __import__("numpy").array
    train(epochs(Texts(container), batch_size=128, multiprocessing_context="fork"))


def copying_in_large_batches():
    """Most of a batch reads pages that are already copied."""
    indexes = [[0] * 20_000 + list(range(start, start + 2_000)) for start in range(0, 128_000, 2_000)]
    options = {"num_workers": 1, "collate_fn": len, "multiprocessing_context": "fork"}
    train(DataLoader(Texts(list), batch_sampler=indexes, **options))


def remember(index):
    kept.append(bytearray(20_000))


def pool():
    with multiprocessing.get_context("fork").Pool(1) as workers:
        train(workers.apply(remember, [index]) for index in range(600))


def serve():
    model = torch.nn.Linear(4, 3001)
    with torch.no_grad():
        for _ in range(300):
            kept.append(model(torch.ones(4)))


def server():
    worker = multiprocessing.get_context("fork").Process(target=serve, name="Server")
    worker.start()
    worker.join()


def program():
    code = "import sys\nkept = [b'x' * 200_000 + line for line in sys.stdin.buffer]"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, bufsize=0) as child:
        train((child.stdin.write(b"\n"), time.sleep(0.01)) for _ in range(800))


def scenario():
    batches = epochs(Caching(10**6), multiprocessing_context="fork")
    return lambda: next(batches)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
