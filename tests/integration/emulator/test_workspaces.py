"""A convolution on a card that has no room for its best workspace."""

import contextlib
import ctypes
import gc
import itertools

import pytest
import torch
from support import needs_heuristics

from memleak.agent.probes.workspaces import is_workspace_refusal
from memleak.emulator import convolutions

pytestmark = pytest.mark.emulator

MIB = 1 << 20
SIZES = itertools.count(256, 32)  # each is new to torch's cache of plans, and takes whole segments
PASSES = {
    "forward": lambda images, weight: torch.conv2d(images, weight, padding=1),
    "input": lambda images, weight: torch.nn.grad.conv2d_input(images.shape, weight, images, padding=1),
    "weight": lambda images, weight: torch.nn.grad.conv2d_weight(images, weight.shape, images, padding=1),
}


@pytest.fixture(scope="module")
def all_refusals():
    """What the probe and the driver say of each refusal. torch cannot detach an observer."""
    seen = []
    ask_driver = ctypes.CDLL(None)._ZN8emulator23is_asking_for_workspaceEv
    ask_driver.restype = ctypes.c_bool
    torch.cuda.init()
    torch._C._cuda_attach_out_of_memory_observer(
        lambda *_: seen.append((is_workspace_refusal(), ask_driver()))
    )
    return seen


@pytest.fixture
def refusals(all_refusals):
    all_refusals.clear()
    return all_refusals


def operands():
    size = next(SIZES)
    options = {"device": "cuda", "dtype": torch.bfloat16}
    return torch.zeros(16, 64, size, size, **options), torch.zeros(64, 64, 3, 3, **options)


@contextlib.contextmanager
def room_for(nbytes, is_a_fraction=True):
    gc.collect()
    torch.cuda.empty_cache()
    # What earlier tests left alive may keep a segment with room in it.
    large = (
        one for one in torch.cuda.memory_snapshot() if one["segment_type"] == "large" and not one["stream"]
    )
    blocks = (block for segment in large for block in segment["blocks"])
    gaps = [block["size"] for block in blocks if block["state"] == "inactive" and block["size"] > MIB]
    plugs = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in gaps]
    free, total = torch.cuda.mem_get_info()
    if is_a_fraction:
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / total)
    filler = torch.empty(0 if is_a_fraction else free - nbytes, dtype=torch.uint8, device="cuda")
    try:
        yield
    finally:
        del filler, plugs
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.empty_cache()


def peak_of(convolve, *arguments):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    convolve(*arguments)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("is_a_fraction", [True, False])
@pytest.mark.parametrize("is_timed", [False, True])
@pytest.mark.parametrize("name", PASSES)
def test_each_pass_runs_where_only_its_result_fits(refusals, name, is_timed, is_a_fraction):
    images, weight = operands()
    room = 8 * MIB + (0 if name == "weight" else images.nbytes)
    with torch.backends.cudnn.flags(enabled=True, benchmark=is_timed), room_for(room, is_a_fraction):
        assert peak_of(PASSES[name], images, weight) <= room
    # A benchmark passes over the engines that the card's free memory rules out.
    assert set(refusals) == {(True, True)} or (is_timed and not is_a_fraction and not refusals)


@pytest.mark.parametrize("has_cudnn", [True, False])
def test_a_plan_that_torch_has_kept_gives_way_too(refusals, monkeypatch, has_cudnn):
    if not has_cudnn:
        monkeypatch.setattr(convolutions._heuristics, "ask", lambda _: [])
    images, weight = operands()
    assert peak_of(PASSES["forward"], images, weight) > 2 * images.nbytes
    with room_for(images.nbytes + 8 * MIB):
        PASSES["forward"](images, weight)
    assert set(refusals) == {(True, True)}


def test_the_largest_fallback_that_fits_is_taken(monkeypatch):
    sizes = [400 * MIB, 200 * MIB, 100 * MIB]
    monkeypatch.setattr(convolutions._heuristics, "ask", lambda _: sizes)
    images, weight = operands()
    with room_for(images.nbytes + sizes[1] + 8 * MIB):
        assert peak_of(PASSES["forward"], images, weight) == images.nbytes + sizes[1]


@needs_heuristics
def test_a_benchmark_with_room_keeps_the_best_engine():
    for _ in range(8):
        images, weight = operands()
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            first, later = (peak_of(PASSES["forward"], images, weight) for _ in range(2))
        assert min(first, later) > 2 * images.nbytes


def test_the_result_of_a_convolution_is_no_workspace(refusals):
    images, weight = operands()
    PASSES["forward"](images, weight)
    with room_for(8 * MIB), pytest.raises(torch.OutOfMemoryError):
        PASSES["forward"](images, weight)
    assert refusals == [(False, False)]


def test_a_refusal_on_the_thread_of_the_backward_pass_is_known(refusals):
    images, weight = operands()
    output = torch.conv2d(images, weight.requires_grad_(), padding=1)
    with room_for(8 * MIB):
        output.backward(images)
    assert set(refusals) == {(True, True)}
