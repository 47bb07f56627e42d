"""Every operator in torch's own database of test inputs gives the CPU's values, gradients and warnings."""

import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from memleak.emulator.notes import read_omissions, values_of

pytestmark = [pytest.mark.emulator, pytest.mark.slow]
SAMPLES = 3
# A real card differs from the CPU in these too.
DIFFERENT_ON_CUDA = {
    "_native_batch_norm_legit": "it returns statistics when evaluating",
    "native_batch_norm": "it returns statistics when evaluating",
    "linalg.lstsq": "it has one driver",
    "sparse.mm": "its reductions have no CUDA kernel",
    "tensor_split": "its indices must be on the CPU",
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu": "it has no CUDA kernel",
    "nonzero_static": "torch 2.9 divides by zero on an empty input",
}


def results_on(device, operator, sample):
    leaves = []

    def move(value):
        if not isinstance(value, torch.Tensor):
            return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value
        moved = value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
        leaves.extend([moved] * value.requires_grad)
        return moved

    first, arguments, keywords = tree_map(move, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    results = tree_leaves(operator(first, *arguments, **keywords))
    dense = [one.to_dense() for one in results if getattr(one, "requires_grad", False)]
    weighted = [
        (one * torch.linspace(0.5, 1, one.numel()).view(one.shape).to(one)).sum().real for one in dense
    ]
    results += torch.autograd.grad(weighted, leaves, allow_unused=True) if weighted else []
    return [one.detach().cpu() if isinstance(one, torch.Tensor) else one for one in results]


def texts_of(caught):
    return {str(one.message).partition(" (Triggered internally")[0] for one in caught}


def mismatch(operator):
    """Return how a sample differs on the emulator, an empty string if none does, or None if none ran."""
    outcome = None
    samples = list(operator.sample_inputs("cpu", torch.float32, requires_grad=operator.supports_autograd))
    for sample in samples[:: max(1, len(samples) // SAMPLES)]:
        try:
            with warnings.catch_warnings(record=True) as usual:
                warnings.simplefilter("always")
                expected = results_on("cpu", operator, sample)
        except Exception:
            continue
        before = read_omissions()
        try:
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                found = results_on("cuda", operator, sample)
            assert texts_of(warned) <= texts_of(usual)
            torch.testing.assert_close(found, expected, equal_nan=True, atol=1e-4, rtol=1e-4)
        except Exception as error:
            return str(error)[:200] or repr(error)
        if values_of(omitted := read_omissions() - before) != "exact":
            return str(omitted)
        outcome = ""
    return outcome


def test_torchs_operators():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

        outcomes = {
            f"{operator.name} {operator.variant_test_name}": mismatch(operator)
            for operator in op_db
            if torch.float32 in operator.supported_dtypes("cuda") & operator.supported_dtypes("cpu")
            and operator.name not in DIFFERENT_ON_CUDA
            and "empty" not in operator.name
        }
    assert {name: outcome for name, outcome in outcomes.items() if outcome} == {}
    print(matched := list(outcomes.values()).count(""), "operators match")
    assert matched > 550
