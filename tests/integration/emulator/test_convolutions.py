"""The workspaces of cuDNN. test_recorded.py holds them against real cards."""

import pytest
import torch
from support import needs_heuristics
from torch.nn.attention import SDPBackend, sdpa_kernel

import memleak
from memleak.emulator import convolutions
from memleak.emulator.notes import Omission

pytestmark = pytest.mark.emulator


def convolve(size, memory_format=torch.contiguous_format):
    """Return the result, and the bytes of the workspace. Each size is new to torch's cache of plans."""
    images = torch.ones(2, 64, size, size, device="cuda").bfloat16().to(memory_format=memory_format)
    weight = torch.ones(64, 64, 3, 3, device="cuda").bfloat16().to(memory_format=memory_format)
    result = memleak.check(lambda: torch.conv2d(images, weight, padding=1), steps=32)
    return result, result.metrics["peak_bytes"] - images.nbytes


@needs_heuristics
def test_a_result_with_convolutions_has_its_margin_and_channels_last_needs_no_copies():
    result, workspace = convolve(48)
    assert workspace > 2 * 64 * 48 * 48 * 2 > 100 * convolve(48, torch.channels_last)[1]
    assert any("from cuDNN's heuristics" in note and "allow 2 MiB" in note for note in result.notes)


def test_without_cudnn_the_workspace_is_a_copy_of_each_operand_and_is_called_an_estimate(monkeypatch):
    monkeypatch.setattr(convolutions, "_heuristics", convolutions.Heuristics())
    monkeypatch.setattr(type(convolutions.installed_torch()), "nvidia_libraries", lambda _: [])
    result, workspace = convolve(40)
    assert workspace == 2 * (2 * 2 * 64 * 40 * 40 + 64 * 64 * 3 * 3)
    assert any("are estimates" in note for note in result.notes)


@needs_heuristics
@pytest.mark.parametrize("flags", [{"benchmark": True}, {"deterministic": True}, {"allow_tf32": False}])
def test_each_setting_trains_with_the_cpus_values_on_an_engine_that_cudnn_chose(flags):
    layer, images = torch.nn.Conv2d(8, 16, 3), torch.randn(2, 8, 9, 9, requires_grad=True)
    expected = torch.autograd.grad(layer(images).square().sum(), [images, layer.weight])
    layer.cuda()

    def step():
        return torch.autograd.grad(layer(images.cuda()).square().sum(), [images, layer.weight])

    with torch.backends.cudnn.flags(enabled=True, **flags):
        result = memleak.check(step, steps=32)
        torch.testing.assert_close([grad.cpu() for grad in step()], list(expected))
    assert any("from cuDNN's heuristics" in note for note in result.notes)


@pytest.mark.parametrize("others", [["MATH"], ["FLASH_ATTENTION", "MATH"]], ids=" ".join)
def test_cudnns_attention_is_taken_where_it_is_asked_for_and_keeps_no_scores(others, omitted):
    query = torch.zeros(1, 8, 4096, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    backends = [getattr(SDPBackend, name) for name in ("CUDNN_ATTENTION", *others)]
    with sdpa_kernel(backends, set_priority=len(others) > 1), memleak.measure() as usage:
        output = torch.nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True)
        output.backward(output.detach())
    assert "Cudnn" in output.grad_fn.name() and usage.peak_bytes < 8 * 4096**2 // 2
    assert omitted(Omission.WORKSPACE, Omission.REFUSED) == ["cuDNN's attention"]
