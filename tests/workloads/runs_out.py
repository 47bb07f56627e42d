"""Scripts that fill a card of 4 GiB, each for a reason of its own. Usage: runs_out.py CASE"""

import sys

import torch

MIB = 2**20
model = torch.nn.Linear(256, 256, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), 0.01)


def block(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def step():
    model(torch.ones(8, 256, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def leak():
    outputs = []
    while True:
        outputs.append(block(200))
        step()


def fast_leak():
    outputs = []
    while True:
        outputs.append(block(900))
        step()


def large_validation_batch():
    for _ in range(10):
        step()
    with torch.no_grad():
        for length in [100] * 40 + [5000]:
            block(length)
            model(torch.ones(8, 256, device="cuda"))


def validation_with_graphs():
    def validate():
        total = 0
        while True:
            total += model(torch.ones(2**20, 256, device="cuda")).sum()

    for _ in range(10):
        step()
    validate()


def first_backward():
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256, device="cuda") for _ in range(14)))
    scores = layers(torch.ones(2**18 - 2**14, 256, device="cuda"))
    torch.nn.CrossEntropyLoss()(scores, torch.zeros(len(scores), dtype=torch.long, device="cuda")).backward()


def too_large():
    teacher = [block(900) for _ in range(3)]
    features = block(600)
    return teacher, features, block(1024)


def large_input():
    for length in [100, 200, 150] * 5 + [2500]:
        batch = block(length)
        scores = block(length)
        step()
        del batch, scores


def fragmentation():
    cache = block(3600)
    del cache
    pieces = [block(100) for _ in range(36)]
    del pieces[::2]
    return pieces, block(1000)


def caught_then_dies():
    try:
        too_large()
    except torch.OutOfMemoryError:
        sys.exit("The batch is too large.")


def retries_in_the_handler():
    try:
        too_large()
    except torch.OutOfMemoryError:
        block(2000)


def recovers():
    for length in [100] * 20 + [5000] + [100] * 30:
        try:
            block(length)
        except torch.OutOfMemoryError:
            continue
        step()


def recovers_then_fails():
    recovers()
    raise ValueError("bad label")


def in_child(_):
    too_large()


def in_a_child():
    torch.multiprocessing.spawn(in_child)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
