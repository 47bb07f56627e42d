"""Programs that print what a measurement could change. The arguments name those to run."""

import copy
import gc
import hashlib
import io
import multiprocessing
import os
import pickle
import random
import signal
import sys
import time
import warnings

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

import memleak

STEPS = 48
kept = []  # a leak, so that a diagnosis runs meanwhile


class Calls(nn.Module):
    """Calls a function in the middle of a forward pass."""

    def forward(self, x):
        during_forward()
        return x


def during_forward():
    pass


def digest(thing):
    torch.save(thing, buffer := io.BytesIO())
    return hashlib.sha256(buffer.getvalue()).hexdigest()[:16]


def new_model(*extra):
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), *extra, nn.Linear(8, 2))


def train(model, loss_of=None, optimizer=None, step=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss_of or (lambda x: model(x).square().mean()))(torch.randn(4, 8)).backward()
        (step or optimizer.step)()
        kept.append(torch.zeros(10))
    return digest(model.state_dict())


def graphs_of(run):
    """Return the graphs that were compiled, in order, and what the run gave."""
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    value = run(backend)
    breaks = sum(torch._dynamo.utils.counters["graph_break"].values())
    return (
        len(graphs),
        breaks,
        hashlib.sha256(repr([len(one) for one in graphs]).encode()).hexdigest()[:8],
        value,
    )


def fullgraph():
    model = new_model()

    def loss_of(x):
        memleak.step() if "by-hand" in sys.argv else None
        return checkpoint(model, x, use_reentrant=False).sum()

    return graphs_of(lambda backend: train(model, torch.compile(loss_of, backend=backend, fullgraph=True)))


def compiled_module():
    model = new_model()

    def run(backend):
        compiled = torch.compile(model, backend=backend, dynamic=False)
        return train(compiled), [compiled(torch.ones(rows, 8)).shape for rows in (4, 5, 4)]

    return graphs_of(run)


def compiled_optimizer():
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters())
    return graphs_of(
        lambda backend: train(model, None, optimizer, torch.compile(optimizer.step, backend=backend))
    )


def aot_eager():
    model = new_model()
    model.compile(backend="aot_eager")
    return train(model)


def cond():
    model, x = new_model().eval(), torch.ones(4, 8)
    return torch.cond(x.sum() > 0, lambda x: model(x), lambda x: -model(x), (x,)).tolist()


def export():
    train(model := new_model())
    programs = (torch.export.export(model.eval(), (torch.ones(4, 8),), strict=one) for one in (True, False))
    return [[str(node.target) for node in program.graph.nodes] for program in programs]


def torchscript():
    model = new_model()
    scripted = torch.jit.script(model)
    return train(scripted), scripted.code, torch.jit.trace(model.eval(), torch.ones(4, 8)).code


def fx():
    return torch.fx.symbolic_trace(new_model()).code


def pickling_and_copying():
    global during_forward
    model, seen = new_model(Calls()), set()
    optimizer = torch.optim.Adam(model.parameters())

    def look():
        hooks = torch.nn.modules.module._global_forward_pre_hooks, len(model._forward_hooks)
        seen.add(
            (
                len(pickle.dumps(copy.deepcopy(model))) > 0,
                bool(hooks[0]),
                hooks[1],
                *vars(model),
                *vars(optimizer),
            )
        )

    during_forward = look
    train(model, None, optimizer)
    during_forward = lambda: None  # noqa: E731
    return sorted(seen), digest(model), model.register_forward_hook(print).id


def fused_inference():
    layer, x = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), torch.ones(2, 4, 32)
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(x)
    return [event.name for event in profile.events()]


def generators():
    train(new_model())
    return random.random(), digest(torch.get_rng_state())


def heap_search():
    train(model := new_model())
    gc.collect()
    found = sum(one is model for one in gc.get_objects())
    return found, [type(one).__name__ for one in gc.get_referrers(model[0].weight)]


class Preempted(Exception):
    pass


def signals():
    """A handler runs wherever the program is, which may be in memleak's own work."""
    global during_forward
    model, saved = new_model(Calls()), []
    signal.signal(signal.SIGUSR1, lambda *_: saved.append(len(pickle.dumps(model))))
    during_forward = lambda: os.kill(os.getpid(), signal.SIGUSR1)  # noqa: E731
    train(model)
    during_forward = lambda: None  # noqa: E731

    def preempt(*_):
        raise Preempted

    signal.signal(signal.SIGALRM, preempt)
    optimizer = torch.optim.SGD(model.parameters())
    caught = 0
    for _ in range(40):
        try:
            deadline = time.monotonic() + 10
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            while time.monotonic() < deadline:
                model(torch.ones(8))
                optimizer.step()
        except Preempted:
            caught += 1
    torch.set_grad_enabled(True)  # the optimizer may have been cut short
    return len(saved), caught


class Samples(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return nn.Dropout()(torch.rand(8)) + random.random()


def workers():
    loaders = (
        DataLoader(Samples(), 2, num_workers=1, multiprocessing_context=one) for one in ("fork", "spawn")
    )
    return [digest(torch.cat(list(loader))) for loader in loaders]


def in_child(seed):
    torch.manual_seed(seed)
    return train(new_model())


def spawn():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.map(in_child, [1, 2])


def ending():
    sys.excepthook = lambda kind, error, entry: print("the hook got", error, entry.tb_frame.f_code.co_name)
    raise ValueError("a bad batch")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name in (name for name in sys.argv[1:] if name != "by-hand"):
        torch.manual_seed(0)
        random.seed(0)
        print(name, repr(globals()[name]()))
