"""What a search names as the holder, and the next move that it gives."""

import collections
import functools
import gc
import threading

import numpy as np
import pytest
import torch

from memleak.agent.diagnosis.hints import CPP_ONLY, DETACH
from memleak.agent.diagnosis.holders import find_holders
from memleak.agent.diagnosis.retainers import add_retainers, loop_holding
from memleak.capture.records import Bound, Evidence
from memleak.system.stacks import Block


class Meter:
    def __repr__(self):
        raise AssertionError("the search ran the user's code")


def blocks_of(tensors):
    return [Block(one.untyped_storage().data_ptr(), one.untyped_storage().nbytes(), ()) for one in tensors]


def holders_of(kept, blocks, count_grows=True):
    evidence = Evidence()
    add_retainers(evidence, blocks, lambda: kept, count_grows=count_grows)
    return evidence.holders


def in_a_list(tensors):
    return [*tensors]


def in_an_attribute(tensors):
    meter = Meter()
    meter.history = [*tensors]
    return meter


def in_a_cache(tensors):
    cached = functools.cache(lambda key: tensors.pop())
    for key in range(len(tensors)):
        cached(key)
    return cached


def in_hooks(tensors):
    module = torch.nn.Identity()
    for tensor in tensors:
        module.register_forward_hook(lambda *_, tensor=tensor: None)
    return module


def in_exceptions(tensors):
    def fail(batch):
        raise ValueError

    errors = []
    while tensors:
        try:
            fail(tensors.pop())
        except ValueError as error:
            errors.append(error)
    return errors


def by_id(tensors):
    return {id(tensor): tensor for tensor in tensors}


def as_slices(tensors):
    return [tensor[:2] for tensor in tensors]


def as_arrays(tensors):
    return [tensor.numpy() for tensor in tensors]


@pytest.mark.parametrize(
    ("keep", "path", "hint"),
    [
        (in_a_list, "kept (list, 20 items) -> Tensor", "Nothing empties"),
        (in_an_attribute, "kept.history (list, 20 items)", "Nothing empties"),
        (in_a_cache, "lru_cache, 20 items", "functools' cache"),
        (in_hooks, "kept._forward_hooks (OrderedDict, 20 items)", "remove()"),
        (in_exceptions, "frame of fail() local batch", "stored exception"),
        (by_id, "kept (dict, 20 items)", "keyed by id()"),
        (as_slices, "kept (list, 20 items)", "A slice of 8 B"),
        (as_arrays, "ndarray.base", ".numpy()"),
    ],
)
def test_the_path_and_the_hint(keep, path, hint):
    tensors = [torch.zeros(64) for _ in range(20)]
    blocks, kept = blocks_of(tensors), keep(tensors)
    del tensors
    holders = holders_of(kept, blocks)
    assert holders.is_named and path in holders.retainers[0] and hint in holders.hint


def test_a_graph_is_followed_to_what_it_has_saved():
    weight, total, blocks = torch.ones(64, requires_grad=True), 0, []
    for _ in range(10):
        hidden = weight.exp()
        blocks, total = blocks + blocks_of([hidden]), total + hidden.sum()
    del hidden
    holders = holders_of(total, blocks)
    assert holders.retainers == ["kept -> grad_fn (31 chained nodes) -> saved tensors"]
    assert (holders.hint, holders.graph_nodes) == (DETACH, 31)


def test_one_tensor_that_gets_longer_is_no_pile():
    kept = torch.zeros(64)
    assert "this one keeps growing" in holders_of(kept, blocks_of([kept]), count_grows=False).hint


@pytest.mark.parametrize(("items", "bound"), [(5, Bound("kept", 5, 8)), (8, None)])
def test_a_container_that_has_yet_to_fill_gives_its_bound(items, bound):
    kept = collections.deque((torch.zeros(4) for _ in range(items)), maxlen=8)
    assert holders_of(kept, blocks_of(kept)).bound == bound


def test_a_local_of_another_thread_is_named():
    blocks, ready, done = [], threading.Event(), threading.Event()

    def prefetch():
        batches = [torch.zeros(4) for _ in range(8)]
        blocks.extend(blocks_of(batches))
        ready.set()
        done.wait()

    (thread := threading.Thread(target=prefetch)).start()
    ready.wait()
    try:
        assert holders_of(None, blocks).retainers[0].startswith("prefetch() on another thread: batches")
    finally:
        done.set()
        thread.join()


def test_a_block_that_no_name_reaches_is_said_to_be_of_cpp():
    holders = holders_of(None, [Block(64, 4, ())])
    assert (holders.is_named, holders.hint) == (False, CPP_ONLY)


def test_a_loop_is_named_with_what_it_holds():
    node = Meter()
    node.itself, node.payload = node, torch.zeros(4)
    loop, tail = loop_holding(node.payload, [node, *gc.get_referents(node)])
    assert (loop.text, tail.text) == ("Meter.itself -> Meter", "Meter.payload -> Tensor")


def test_each_block_counts_once_for_the_nearest_name():
    model, outputs = torch.nn.Linear(8, 8, bias=False), [torch.zeros(4) for _ in range(20)]
    views = {"deep": [[np.zeros(1), outputs[0][:1]]]}
    sizes = {block.address: block.size for block in blocks_of([model.weight, *outputs])}
    holders = find_holders(sizes, into_libraries=False, workload=lambda: (model, outputs, views)).holders
    assert [(one.path.split()[0], one.bytes) for one in holders] == [("outputs", 320), ("model", 256)]
