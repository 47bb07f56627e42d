"""Checkpoints and views for the tests, and the brute-force measure that they are checked against."""

import json
import pickle
import warnings
import zipfile
from collections import OrderedDict, namedtuple

import numpy as np
import torch
from click.testing import CliRunner
from hypothesis import strategies as st

from memleak.checkpoints.contents import View
from memleak.cli import main

Pair = namedtuple("Pair", "first second")


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """Has no storage of its own, like DTensor."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class Holder:
    def __init__(self, value):
        self.value = value


def sliced(rows=256):
    """One row of a matrix: 1 KiB of tensor and the other rows as waste."""
    return {"model": {"row": torch.randn(rows, 256)[3]}, "step": 7}


def assortment():
    """A state with views of many kinds, on storages that are mostly unreached."""

    def matrix(dtype=torch.float32):
        return (torch.rand(24, 32) * 100).to(dtype)

    tied, shared, flat = matrix()[2:4], matrix(), matrix().flatten()
    model = OrderedDict(embed=tied, head=tied.detach(), transposed=tied.t())
    model._metadata = {"": {"version": 2}}
    return {
        "model": model,
        "overlap": [flat[100:200], flat[150:260], flat[500:510]],
        "columns": Pair(shared[:, 3], shared[:, 9:12]),
        "expanded": matrix(torch.float16)[5, :8].expand(1000, 8),
        "windows": matrix(torch.int64).flatten()[10:90:2].unfold(0, 5, 2),
        "scalar": matrix(torch.bfloat16)[3, 3],
        "empty": matrix()[7:7],
        "fp8": matrix(torch.float8_e4m3fn)[::3],
        "uint16": matrix(torch.uint16)[:, 4],
        "conjugate": torch.randn(40, dtype=torch.complex64)[5:9].conj(),
        "parameter": torch.nn.Parameter(matrix()[1]),
        "plain": ("text", 1.5, None, 10**30),
    }


def quantised(rows=64):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.quantize_per_tensor(torch.rand(rows, 16), 0.01, 3, torch.qint8)


def leaves(state):
    return torch.utils._pytree.tree_leaves(state)


def assert_same_state(actual, expected):
    assert torch.utils._pytree.tree_structure(actual) == torch.utils._pytree.tree_structure(expected)
    for new, old in zip(leaves(actual), leaves(expected), strict=True):
        assert type(new) is type(old)
        if isinstance(old, torch.Tensor):
            assert (new.dtype, new.shape, new.requires_grad) == (old.dtype, old.shape, old.requires_grad)
            assert new.tolist() == old.tolist()
        else:
            assert new == old


def addresses(view):
    """Every byte of every element, in the order of the elements."""
    found = np.array([view.offset])
    for size, stride in zip(view.shape, view.strides, strict=True):
        found = (found[:, None] + np.arange(size) * stride).ravel()
    return (found[:, None] * view.itemsize + np.arange(view.itemsize)).ravel()


def masked_bytes(views, nbytes):
    mask = np.zeros(nbytes, dtype=bool)
    for view in views:
        mask[addresses(view)] = True
    return int(mask.sum())


def sharing(tensors):
    """For each byte of each tensor, the first byte that has the same address."""
    places = [
        addresses(View(t.storage_offset(), t.shape, t.stride(), t.element_size()))
        + t.untyped_storage().data_ptr()
        for t in tensors
    ]
    _, first, inverse = np.unique(np.concatenate(places), return_index=True, return_inverse=True)
    return first[inverse].tolist()


@st.composite
def random_views(draw, itemsizes=(1, 2, 4, 8)):
    """Views with any strides at all, and the length of a storage that holds them."""
    views = []
    for _ in range(draw(st.integers(1, 5))):
        axes = draw(
            st.lists(st.tuples(st.integers(0, 9), st.integers(0, 12) | st.integers(0, 90)), max_size=4)
        )
        shape, strides = tuple(size for size, _ in axes), tuple(stride for _, stride in axes)
        views.append(View(draw(st.integers(0, 150)), shape, strides, draw(st.sampled_from(itemsizes))))
    end = max(int(addresses(view).max(initial=0)) + 1 for view in views)
    return views, -(-end // 8) * 8 + 8 * draw(st.integers(0, 20))


@st.composite
def random_slices(draw):
    """Slices of one tensor with three dimensions, in the form of `random_views`."""
    base, views = torch.empty(6, 8, 10), []
    for _ in range(draw(st.integers(1, 4))):
        cuts = [
            slice(draw(st.integers(0, size - 1)), draw(st.integers(1, size + 3)), draw(st.integers(1, 3)))
            for size in base.shape
        ]
        cut = base[tuple(cuts)].permute(draw(st.permutations(range(3))))
        views.append(View(cut.storage_offset(), tuple(cut.shape), cut.stride(), 4))
    return views, base.nbytes


def tensors_of(views, nbytes):
    storage = torch.randint(0, 256, (nbytes,), dtype=torch.uint8).untyped_storage()
    dtypes = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return [
        torch.empty(0, dtype=dtypes[view.itemsize]).set_(storage, view.offset, view.shape, view.strides)
        for view in views
    ]


def write_zip(path, records, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(f"archive/{name}", data)
    return path


def records_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write_index(folder, shards, save, name="model.safetensors.index.json"):
    for shard, tensors in shards.items():
        save(tensors, folder / shard)
    weight_map = {key: shard for shard, tensors in shards.items() for key in tensors}
    (folder / name).write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}))
    return folder / name


def save_distributed(state, folder):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=folder)
    return folder


class Marker:
    """Loading this creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def run(*args):
    """Run the command line, and return its exit code, its JSON results and what it showed."""
    outcome = CliRunner().invoke(main, [*map(str, args), "--json", "-"], catch_exceptions=False)
    results = json.loads(outcome.stdout)["results"] if outcome.stdout else []
    return outcome.exit_code, results, outcome.stderr


def number(value):
    return pickle.dumps(value, 2)[2:-1]
