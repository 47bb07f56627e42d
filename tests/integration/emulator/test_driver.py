"""The emulated card from inside: its capacity, and what it does with values that it did not compute."""

import ctypes
import random

import pynvml
import pytest
import torch
from support import python

import memleak
from memleak.emulator.launch import current_emulation
from memleak.emulator.notes import Omission, read_omissions
from memleak.emulator.stubs import write_stubs

pytestmark = pytest.mark.emulator
LARGE = 2**25  # floats, which is above the size limit
READS = (Omission.UNKNOWN_READ, Omission.UNKNOWN_SHAPE, Omission.PLAUSIBLE, Omission.QUIET_READ)


def test_the_card_is_the_one_that_was_asked_for_and_no_real_library_is_loaded():
    card, found = current_emulation().card, torch.cuda.get_device_properties(0)
    assert (found.total_memory, f"{found.major}.{found.minor}") == (card.capacity, card.capability)
    assert (found.multi_processor_count, found.name) == (card.multiprocessors, f"{card.product} (emulated)")
    torch.eye(2, device="cuda").inverse()  # which loads a library of its own
    with open("/proc/self/maps") as maps:
        assert not [line for line in maps if "/nvidia/" in line or "libcuda.so" in line]


def test_more_than_the_capacity_is_torchs_own_error(omitted):
    torch.cuda.empty_cache()  # which earlier tests have filled
    free = torch.cuda.mem_get_info()[0]
    held = torch.empty(free - 2**30, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 4\.00 GiB"):
        torch.empty(2**30, device="cuda")
    del held
    assert torch.empty(2**30, device="cuda").is_cuda


def test_a_large_operation_is_skipped_and_what_follows_from_it_is_unknown(omitted):
    def step():
        return torch.ones(LARGE, device="cuda")[:4].sum()

    result = memleak.check(step, steps=32)
    assert (result.verdict, result.values, result.metrics["peak_bytes"]) == ("pass", "partial", 4 * LARGE + 4)
    assert any("skipped aten::fill_" in note for note in result.notes)
    assert memleak.check(lambda: torch.ones(4, device="cuda").sum().item(), steps=32).values == "exact"


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[0].item(),
        lambda x: x.tolist(),
        lambda x: bool(x.sum() > 0),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: torch.equal(x, x + 1),
        lambda x: torch.empty(4, pin_memory=True).copy_(x, non_blocking=True),
        lambda x: x.untyped_storage().cpu(),
        lambda x: x.to("cuda:1" if torch.cuda.device_count() > 1 else "cuda").double().cpu(),
    ],
)
def test_every_way_to_read_an_unknown_value_names_its_line(omitted, read):
    read(torch.ones(LARGE, device="cuda")[:4].clone())
    (line,) = omitted(*READS)
    assert line.endswith(f"test_driver.py:{read.__code__.co_firstlineno}")


def test_checks_and_loops_on_unknown_values_go_on_as_they_would_on_zeros(omitted):
    unknown = torch.ones(LARGE, device="cuda")[:6].view(2, 3)
    torch.distributions.Categorical(logits=unknown).sample()
    torch.distributions.Normal(unknown, unknown.exp()).sample()
    unfinished = (unknown.argmax(1) != 2) & torch.zeros(2, dtype=torch.bool, device="cuda")
    assert unfinished.max() == 0
    assert (unknown / unknown.sum()).isfinite().all()
    assert omitted(*READS)


def test_a_copy_keeps_what_was_worked_out_on_unknown_zeros():
    zeros = torch.ones(LARGE, device="cuda")[: 2**15]
    assert zeros.clone().sum() == 0 and zeros.exp().clone().sum() == 2**15
    zeros[-1] = 3
    assert zeros.clone().sum() == 3


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_skipped_batch_norm_leaves_the_statistics_that_it_updates_unknown(omitted, training, affine):
    layer = torch.nn.BatchNorm2d(2, affine=affine).cuda().train(training)
    layer(torch.ones(LARGE, device="cuda")[:16].view(2, 2, 2, 2))
    layer.running_mean.cpu()
    assert bool(omitted(*READS)) == training


def test_an_extension_is_computed_by_its_cpu_kernel_and_an_unknown_shape_is_noticed(omitted):
    nms = pytest.importorskip("torchvision.ops").nms
    corners = torch.rand(30, 2, generator=torch.Generator().manual_seed(0))
    boxes, scores = torch.cat([corners, corners + 1], 1), corners.sum(1)
    assert nms(boxes.cuda(), scores.cuda(), 0.6).tolist() == nms(boxes, scores, 0.6).tolist()
    assert not omitted(*READS)
    nms(boxes.cuda(), torch.ones(LARGE, device="cuda")[:30], 0.6)
    assert omitted(Omission.UNKNOWN_SHAPE)


def test_memory_that_is_written_again_is_known_again(omitted):
    large = torch.ones(LARGE, device="cuda")
    assert large[:8].fill_(2).sum().item() == 16
    assert large[8:16].copy_(torch.arange(8)).sum().item() == 28
    assert large.zero_()[-3:].tolist() == [0, 0, 0]
    large.fill_(1)
    del large
    assert torch.empty(LARGE, device="cuda")[:8:2].fill_(3).sum().item() == 12
    assert not omitted(*READS)


def test_known_and_unknown_stretches_are_kept_apart_to_the_element(omitted):
    tensor, unknown = torch.zeros(64, device="cuda"), torch.ones(LARGE, device="cuda")
    is_known, chance = [True] * 64, random.Random(0)
    for _ in range(300):
        start, stop = sorted(chance.sample(range(65), 2))
        if (action := chance.randrange(3)) < 2:
            tensor[start:stop] = unknown[: stop - start] if action else 1
            is_known[start:stop] = [not action] * (stop - start)
        else:
            before = read_omissions()
            tensor[start:stop].cpu()
            assert bool(read_omissions() - before) != all(is_known[start:stop])


def test_a_kernel_whose_arguments_cannot_be_known_makes_every_value_unknown(omitted):
    tensor, driver, kernel = torch.ones(4, device="cuda"), ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    torch.cuda._sleep(10)
    assert tensor.sum().item() == 4 and not omitted(Omission.NOT_COMPUTED)
    assert driver.cuModuleGetFunction(ctypes.byref(kernel), None, b"my_kernel") == 0
    assert driver.cuLaunchKernel(kernel) == 0
    tensor.cpu()
    assert omitted(Omission.NOT_COMPUTED) == ["my_kernel"] and omitted(*READS)


def test_a_call_that_is_not_modelled_fails_and_is_named(omitted):
    runtime, address = ctypes.CDLL(None), ctypes.c_void_p()

    def step():
        assert runtime.cudaMallocPitch(ctypes.byref(address), None, 64, 64) != 0
        runtime.cudaGetLastError()

    assert any(
        "refused" in note and "cudaMallocPitch" in note for note in memleak.check(step, steps=32).notes
    )


@pytest.mark.parametrize(
    "name",
    ["cudaMallocPitch", "cudaMalloc3D", "cuMemAllocHost_v2", "cudaGraphAddNode", "cudaIpcOpenMemHandle",
     "cudnnBackendFinalize", "cusolverDnSgetrf_bufferSize", "cudaFromTheFuture", "nvshmem_malloc"],
)  # fmt: skip
def test_a_generated_function_that_could_matter_for_memory_refuses(name):
    assert "memleak_emulator_refuse" in write_stubs([name], [])


def test_the_cpus_work_for_the_card_is_not_counted_as_the_programs():
    matrix = torch.ones(256, 256, device="cuda", dtype=torch.bfloat16)
    with memleak.measure("cpu") as usage:
        (matrix @ matrix).softmax(1)
    assert usage.peak_bytes == 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int64])
def test_nccl_reduces_as_the_cpu_does(dtype):
    parts = [(torch.randn(5000) * torch.logspace(-8, 4.5, 5000)).to(dtype) for _ in range(2)]
    on_cards = [part.to(f"cuda:{index}") for index, part in enumerate(parts)]
    torch.cuda.nccl.all_reduce(on_cards)
    for found in on_cards:
        torch.testing.assert_close(found.cpu(), parts[0] + parts[1], rtol=0, atol=0, equal_nan=True)


def test_a_refused_call_leaves_no_result_exact():
    def step():
        ctypes.CDLL(None).cudaMallocPitch(None, None, 64, 64)
        ctypes.CDLL(None).cudaGetLastError()

    assert memleak.check(step, steps=32).values == "partial"


def test_what_loggers_ask_of_the_card_is_answered():
    readings = ("utilization", "memory_usage", "temperature", "power_draw", "clock_rate")
    assert [getattr(torch.cuda, name)() for name in readings] == [0] * 5
    pynvml.nvmlInit()
    bus = pynvml.nvmlDeviceGetPciInfo(pynvml.nvmlDeviceGetHandleByIndex(0))
    assert (bus.bus, bus.busId) == (torch.cuda.get_device_properties(0).pci_bus_id, "00000000:01:00.0")
    assert int(pynvml.nvmlSystemGetDriverVersion().partition(".")[0]) >= 525


@pytest.mark.slow
def test_a_uuid_chooses_the_visible_card():
    uuid = str(torch.cuda.get_device_properties(1).uuid)
    code = """
    import json, torch
    print(json.dumps([torch.cuda.device_count(), str(torch.cuda.get_device_properties(0).uuid)]))
    """
    assert python(code, env={"CUDA_VISIBLE_DEVICES": f"GPU-{uuid[:8]}"}) == [1, uuid]


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_sparse_embedding_bag_has_the_cpus_gradient(mode):
    def gradient(device):
        weight = torch.ones(10, 4, device=device, requires_grad=True)
        rows, offsets = torch.tensor([1, 2, 2, 5], device=device), torch.tensor([0, 3], device=device)
        torch.nn.functional.embedding_bag(rows, weight, offsets, mode=mode, sparse=True).sum().backward()
        return weight.grad.cpu().to_dense()

    torch.testing.assert_close(gradient("cuda"), gradient("cpu"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loss", ["mse_loss", "smooth_l1_loss"])
def test_a_reduced_loss_gives_no_warning(loss):
    ones = torch.ones(4, 3, device="cuda")
    assert getattr(torch.nn.functional, loss)(3 * ones, ones).item() == {"mse_loss": 4}.get(loss, 1.5)
