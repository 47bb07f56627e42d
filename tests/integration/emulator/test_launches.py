"""A kernel that no operator launched spoils what it can write, and nothing else."""

import pytest
import torch

from memleak.emulator.notes import Omission, read_omissions

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.emulator


def are_known(*tensors):
    def is_known(tensor):
        before = read_omissions()
        tensor.cpu()
        return not read_omissions() - before

    return [is_known(tensor) for tensor in tensors]


def ones(count):
    return [torch.ones(16, device="cuda") for _ in range(count)]


@triton.jit
def scatter(source, places, target, total, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(source + at, at < count)
    tl.store(target + tl.load(places + at, at < count), values, at < count)
    tl.atomic_add(total, tl.sum(values))


@triton.jit
def write_through(table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 2.0)


def test_a_kernel_spoils_the_whole_storage_of_what_it_writes(omitted):
    before, source, target, total, after = ones(5)
    places = torch.arange(4, device="cuda")
    scatter[(1,)](source, places, target[4:8], total, 4, BLOCK=4)
    assert are_known(before, source, places, after) == [True] * 4
    assert are_known(target[:1], target[-1:], total) == [False] * 3
    assert omitted(Omission.NOT_COMPUTED) == ["scatter"]
    del target, total, after
    target, total, after = torch.ones(512, device="cuda"), *ones(2)  # other blocks than the first launch saw
    scatter[(1,)](source, places, target, total, 4, BLOCK=4)
    assert are_known(target[-1:], total, after) == [False, False, True]


def test_a_kernel_that_writes_through_a_table_of_pointers_spoils_everything():
    (target,) = ones(1)
    write_through[(1,)](torch.tensor([target.data_ptr()], device="cuda"))
    assert are_known(target) == [False]


@pytest.mark.slow
def test_tuning_a_kernel_spoils_no_more():
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (4, 8)], key=["count"])(scatter)
    source, target, total, other = ones(4)
    tuned[(1,)](source, torch.arange(4, device="cuda"), target, total, 4)
    assert are_known(source, target, total, other) == [True, False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("is_static", [False, True])
def test_a_compiled_function_spoils_its_results_and_what_it_updates(is_static):
    def step(source, total):
        total += source
        return source.sin()

    torch.compiler.reset()
    name = "use_static_cuda_launcher"
    compiled = torch.compile(step, options={name: is_static} if hasattr(torch._inductor.config, name) else {})
    for _ in range(3):  # later calls take a faster launcher
        source, total, other = ones(3)
        assert are_known(compiled(source, total), total, source, other) == [False, False, True, True]
