import collections
import dataclasses
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from checkpoint import samples
from checkpoint.samples import Tagged, Wrapper, assert_same_state, assortment, sharing
from hypothesis import given, settings

import memleak
from memleak.agent.probes import sim


def wasted(state, tmp_path):
    torch.save(state, tmp_path / "state.pt")
    return memleak.inspect_checkpoint(tmp_path / "state.pt").metrics["wasted_bytes"]


def stored(tensors):
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def tensors_in(state):
    return [leaf for leaf in samples.leaves(state) if isinstance(leaf, torch.Tensor)]


def test_everything_but_the_waste_is_kept(tmp_path):
    state = assortment()
    before = wasted(state, tmp_path)
    small = memleak.compact(state)
    assert_same_state(small, state)
    assert small["model"]._metadata == {"": {"version": 2}}
    assert sharing(tensors_in(small)) == sharing(tensors_in(state))
    assert wasted(small, tmp_path) == 0
    assert wasted(state, tmp_path) == before > 0


@given(samples.random_views() | samples.random_slices())
@settings(max_examples=200, deadline=None, derandomize=True)
def test_random_views_keep_values_and_sharing(case):
    tensors = samples.tensors_of(*case)
    small = memleak.compact(tensors)
    assert all(map(torch.equal, small, tensors))
    assert sharing(small) == sharing(tensors)
    assert stored(small) <= stored(tensors)


@pytest.mark.parametrize(
    ("cut", "elements"),
    [
        (lambda m: [m[:, :10], m[:, 5:20]], 100 * 20),
        (lambda m: [m[:, :10], m[3, 2:5], m[:10, :10].diagonal()], 100 * 10),
        (lambda m: [m[:, 0], m[:, 0], m[:, 50], m[7, 1:9]], 100 + 100 + 8),
        (lambda m: [m[:, :4], m[:, 2:6], m[:, 90]], 100 * 7),
        (lambda m: [m[::2, ::2], m[1::2, 1::2]], 2 * 50 * 50),
        (lambda m: [m[10:20, 30:40], m[15:25, 25:35]], 15 * 15),
    ],
)
def test_overlapping_views_keep_only_the_box_around_them(cut, elements):
    assert stored(memleak.compact(cut(torch.randn(100, 100)))) == 4 * elements


def test_overlap_that_cannot_shrink_is_kept_with_a_warning():
    matrix = torch.randn(200, 200)
    with pytest.warns(UserWarning, match="of bloat remains"):
        row, column = memleak.compact([matrix[0], matrix[:, 0]])
    assert row.data_ptr() == column.data_ptr()


def test_tensor_without_bloat_is_not_copied():
    weight = torch.randn(4, 4)
    assert all(memleak.compact({"w": weight}, device)["w"] is weight for device in (None, "cpu", "cpu:0"))


def test_memory_format_is_kept():
    images = torch.randn(8, 3, 4, 4).contiguous(memory_format=torch.channels_last)[2:4]
    assert memleak.compact(images).is_contiguous(memory_format=torch.channels_last)


def test_any_container_is_rebuilt_and_other_objects_are_shared():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Saved:
        weight: torch.Tensor

    row, array, lock = torch.randn(10, 10)[0], np.ones(3), threading.Lock()
    state = collections.defaultdict(
        lambda: 5, saved=Saved(row), queue=collections.deque([row], 4), a=array, lock=lock
    )
    state["cycle"] = state
    small = memleak.compact(state)
    assert small["saved"].weight is small["queue"][0]
    assert (stored(small["queue"]), small["queue"].maxlen, small["absent"]) == (40, 4, 5)
    assert small["cycle"] is small and small["a"] is array and small["lock"] is lock
    assert state["saved"].weight is row and "absent" not in state


def test_module_keeps_its_ties_and_attributes(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.Linear(8, 8, bias=False))
    model[0].weight = model[1].weight = torch.nn.Parameter(torch.randn(100, 8)[:8])
    model[0].weight.owner = model
    small = memleak.compact(model)
    assert small[0].weight is small[1].weight and small[0].weight.owner is small
    assert torch.equal(small(torch.ones(8)), model(torch.ones(8)))
    assert stored(small.parameters()) == 256


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_subclasses_sparse_and_quantised_tensors(tmp_path):
    tagged = torch.randn(100)[:10].as_subclass(Tagged)
    tagged.extra = torch.randn(100)[:5]
    state = {
        "tagged": tagged,
        "wrapper": Wrapper(torch.randn(100)[:10]),
        "csr": torch.eye(8).to_sparse_csr(),
        "coo": torch.sparse_coo_tensor(torch.arange(9)[None, :3], torch.randn(50)[:3]),
        "quantised": samples.quantised()[4:6],
        "jagged": torch.nested.nested_tensor_from_jagged(torch.randn(50, 2)[:5], torch.tensor([0, 2, 5])),
        "meta": torch.ones(100, device="meta")[:3],
    }
    small = memleak.compact(state)
    assert not torch._utils._sparse_tensors_to_validate
    assert wasted(small, tmp_path) == 0
    assert [type(value) for value in small.values()] == [type(value) for value in state.values()]
    for read in (
        lambda s: s["tagged"],
        lambda s: s["tagged"].extra,
        lambda s: s["wrapper"].inner,
        lambda s: s["csr"].to_dense(),
        lambda s: s["coo"].to_dense(),
        lambda s: s["quantised"].dequantize(),
        lambda s: s["jagged"].values(),
    ):
        assert torch.equal(read(small), read(state))


def test_storage_that_is_saved_itself_stays_whole():
    base = torch.ones(100, dtype=torch.uint8)
    view, storage = memleak.compact([base[:1], base.untyped_storage()])
    assert (storage.nbytes(), view.data_ptr()) == (100, storage.data_ptr())


def test_bad_arguments():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(memleak.UsageError, match="outside its storage"):
        memleak.compact(freed)
    for device in ("gpu", "meta"):
        with pytest.raises(memleak.UsageError, match=f"Cannot compact to the device '{device}'"):
            memleak.compact({}, device)


# Run in a process of its own, since registering `sim` cannot be undone.
_BETWEEN_DEVICES = """
import sys, torch, memleak
from torch.utils._python_dispatch import TorchDispatchMode
from memleak.checkpoints import transfer
from memleak.agent.probes import sim

name = sys.argv[1]
if name == "sim":
    sim.register()
transfer.STAGING_BYTES = 3000

class DenseTransfersOnly(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default and args[0].device != args[1].device:
            assert args[1].is_contiguous(), "a GPU would make a dense copy first"
        return func(*args, **(kwargs or {}))

def cut(flat, matrix, whole):
    return [flat[:500], flat[250:900], matrix[:, 3], matrix[::2, 10:20].t(), whole, whole.t()]

host = [torch.randn(4000), torch.randn(64, 1000), torch.randn(20, 20)]
state = cut(*(tensor.to(name) for tensor in host))
with memleak.measure(name) as usage, DenseTransfersOnly():
    small = memleak.compact(state, "cpu")
assert usage.peak_bytes == 0, usage.peak_bytes
assert all(map(torch.equal, small, cut(*host)))
assert small[0][250:].data_ptr() == small[1].data_ptr() and small[4].data_ptr() == small[5].data_ptr()

for device in (None, name, name + ":0"):
    with memleak.measure(name) as usage:
        kept = memleak.compact(state, device)
    assert kept[4] is state[4] and kept[0].device == state[0].device
    assert usage.peak_bytes == usage.resident_bytes > 0
    assert name != "sim" or usage.peak_bytes == 4 * (900 + 64 + 320)
    del kept
print("checked")
"""


@pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.slow
def test_nothing_temporary_is_made_on_the_source_device(device):
    if device == "sim" and (reason := sim.unavailable_reason()):
        pytest.skip(reason)
    child = subprocess.run([sys.executable, "-c", _BETWEEN_DEVICES, device], capture_output=True, text=True)
    assert child.stdout == "checked\n", child.stderr
