import pytest
import torch

from memleak.kernels import int8

KINDS = [int8.KeepsCopies, int8.Requantises, int8.Dequantises]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def relative_error(actual, exact):
    return float((actual.detach().float() - exact).norm() / exact.norm())


def gradient_error(kind, weight, grad):
    inputs = torch.randn(len(grad), weight.shape[1]).half().requires_grad_()
    kind(weight)(inputs).backward(grad.half())
    return relative_error(inputs.grad, grad.half().float() @ weight)


def test_rows_round_to_within_half_a_step():
    matrix = torch.randn(6, 50) * torch.tensor([1e-3, 1, 1e3, 0, 5, 7])[:, None]
    codes, scales = int8.quantise_rows(matrix)
    assert codes.dtype == torch.int8
    assert codes.abs().amax(dim=1).tolist() == [127, 127, 127, 0, 127, 127]
    assert ((codes * scales[:, None] - matrix).abs() <= 0.5001 * scales[:, None]).all()


@pytest.mark.parametrize("columns", [32, 70])
def test_tiled_product_equals_the_integer_product(columns):
    inputs = torch.randn(5, columns).half()
    codes, scales = int8.quantise_rows(torch.randn(9, columns))
    input_codes, input_scales = int8.quantise_rows(inputs)
    exact = (input_codes.long() @ codes.long().T) * input_scales[:, None] * scales
    assert torch.equal(int8.int8_linear(inputs, int8.to_tiles(codes), scales), exact.half())


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients_follow_plain_torch(kind):
    weight = torch.randn(48, 100)
    inputs = torch.randn(2, 3, 100).half().requires_grad_()
    plain_inputs = inputs.detach().float().requires_grad_()
    outputs, plain = kind(weight)(inputs), torch.nn.functional.linear(plain_inputs, weight)
    grad = torch.randn(2, 3, 48).half()
    outputs.backward(grad)
    plain.backward(grad.float())
    assert relative_error(outputs, plain.detach()) < 0.012
    assert relative_error(inputs.grad, plain_inputs.grad) < 0.02


def test_all_three_share_one_forward_pass():
    weight, inputs = torch.randn(48, 100), torch.randn(4, 100).half()
    first, *others = (kind(weight)(inputs) for kind in KINDS)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(("kind", "percent"), list(zip(KINDS, [1.12, 1.91, 0.78], strict=True)))
def test_error_on_gaussian_data(kind, percent):
    error = gradient_error(kind, torch.randn(1024, 1024), torch.randn(16, 1024))
    assert 100 * error == pytest.approx(percent, abs=0.05)


def test_outliers_in_the_weight_hurt_requantising_most():
    weight = torch.randn(512, 512)
    weight[torch.rand(512, 512) < 0.002] *= 20
    keeps, requantises, dequantises = (gradient_error(kind, weight, torch.randn(16, 512)) for kind in KINDS)
    assert requantises > 1.5 * max(keeps, dequantises)


def test_outliers_in_the_gradient_spare_only_dequantising():
    weight, grad = torch.randn(512, 512), torch.randn(16, 512)
    grad[:, :2] *= 30
    keeps, requantises, dequantises = (gradient_error(kind, weight, grad) for kind in KINDS)
    assert dequantises < 0.01
    assert min(keeps, requantises) > 0.03
