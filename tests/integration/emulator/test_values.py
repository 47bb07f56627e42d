"""On the emulator, a program computes what it computes on the CPU."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from memleak.emulator.notes import read_omissions, values_of

pytestmark = pytest.mark.emulator


@pytest.fixture(autouse=True)
def everything_is_computed():
    before = read_omissions()
    torch.manual_seed(0)
    yield
    assert values_of(read_omissions() - before) == "exact", read_omissions() - before


def outputs_and_gradients(function, inputs, device):
    def move(tensor):
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.is_floating_point())

    inputs = tree_map_only(torch.Tensor, move, inputs)
    leaves = [tensor for tensor in tree_leaves(inputs) if getattr(tensor, "requires_grad", False)]
    if isinstance(function, nn.Module):
        function = copy.deepcopy(function).to(device)
        leaves += function.parameters()
    torch.manual_seed(1)
    outputs = [item for item in tree_leaves(function(*inputs)) if isinstance(item, torch.Tensor)]
    if differentiable := [output for output in outputs if output.requires_grad]:
        total = sum(output.float().sin().sum() for output in differentiable)
        outputs += torch.autograd.grad(total, leaves, materialize_grads=True)
    outputs += function.buffers() if isinstance(function, nn.Module) else []
    return [tensor.detach().cpu() for tensor in outputs]


def assert_same_as_on_cpu(function, *inputs, tolerance=2e-5):
    expected = outputs_and_gradients(function, inputs, "cpu")
    found = outputs_and_gradients(function, inputs, "cuda")
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


MODULES = {
    "convolution": (lambda: nn.Conv2d(4, 6, 3), (2, 4, 8, 8)),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, groups=4), (2, 4, 8, 8)),
    "transposed": (lambda: nn.ConvTranspose3d(2, 3, 2, stride=2), (1, 2, 3, 3, 3)),
    "batch norm": (lambda: nn.BatchNorm2d(4), (3, 4, 5, 5)),
    "batch norm, evaluating": (lambda: nn.BatchNorm2d(4).eval(), (3, 4, 5, 5)),
    "batch norm, no weights": (lambda: nn.BatchNorm1d(4, affine=False).eval(), (3, 4)),
    "rms norm": (lambda: nn.RMSNorm(8), (3, 4, 8)),
    "lstm": (lambda: nn.LSTM(5, 7, 2, bidirectional=True, batch_first=True), (3, 4, 5)),
    "lstm, projected": (lambda: nn.LSTM(5, 7, 2, proj_size=3), (3, 4, 5)),
    "gru": (lambda: nn.GRU(5, 7, 2, bias=False), (3, 4, 5)),
    "plain rnn": (lambda: nn.RNN(5, 7, nonlinearity="relu"), (3, 4, 5)),
    "lstm cell": (lambda: nn.LSTMCell(5, 7), (3, 5)),
    "gru cell": (lambda: nn.GRUCell(5, 7), (3, 5)),
    "dropout": (lambda: nn.Dropout(0.3), (6, 16)),
    "transformer": (lambda: nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0), (5, 2, 32)),
    "log sigmoid": (nn.LogSigmoid, (3, 5)),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", MODULES)
def test_a_module_and_its_gradients(name):
    make, shape = MODULES[name]
    assert_same_as_on_cpu(make(), torch.randn(shape))


def test_a_recurrent_network_drops_the_same_units_in_its_backward_pass():
    network = nn.GRU(2, 3, 2, dropout=0.5).double().cuda()

    def seeded(batch):
        torch.manual_seed(0)
        return network(batch)[0]

    assert torch.autograd.gradcheck(seeded, torch.randn(2, 2, 2).double().cuda().requires_grad_())


def test_a_packed_sequence():
    class Packed(nn.LSTM):
        def forward(self, batch):
            output, state = super().forward(nn.utils.rnn.pack_padded_sequence(batch, [4, 2, 1]))
            return output.data, state

    assert_same_as_on_cpu(Packed(5, 6), torch.randn(4, 3, 5))


@pytest.mark.parametrize("dropout", [0.0, 0.25])  # cuDNN takes only sixteenths
@pytest.mark.parametrize(
    ("backend", "dtype", "key_heads", "mask"),
    [
        (SDPBackend.FLASH_ATTENTION, torch.bfloat16, 4, "causal"),
        (SDPBackend.FLASH_ATTENTION, torch.float16, 2, None),
        (SDPBackend.EFFICIENT_ATTENTION, torch.float32, 4, "causal"),
        (SDPBackend.EFFICIENT_ATTENTION, torch.float32, 4, "bias"),
        (SDPBackend.CUDNN_ATTENTION, torch.bfloat16, 4, "causal"),
        (SDPBackend.CUDNN_ATTENTION, torch.float16, 2, None),
        (SDPBackend.MATH, torch.float32, 2, "bias"),
    ],
)
def test_attention(backend, dtype, key_heads, mask, dropout):
    def attend(query, key, value, bias):
        with sdpa_kernel(backend if query.is_cuda else SDPBackend.MATH):
            return F.scaled_dot_product_attention(
                query, key, value, bias if mask == "bias" else None, dropout, mask == "causal",
                enable_gqa=key_heads != 4,
            )  # fmt: skip

    query, key, value = (torch.randn(2, heads, 9, 16, dtype=dtype) for heads in (4, key_heads, key_heads))
    tolerance = 2e-5 if dtype == torch.float32 else 0.05
    assert_same_as_on_cpu(attend, query, key, value, torch.randn(9, 9), tolerance=tolerance)


FUNCTIONS = {
    "nonzero": lambda x: (x > 0).nonzero(),
    "mask": lambda x: x[x > 0],
    "masked write": lambda x: x.clone().index_put_((x > 0,), x.new_tensor(2.0)),
    "unique": lambda x: x.detach().round().unique(return_inverse=True, return_counts=True),
    "unique rows": lambda x: x.detach().sign().unique(dim=1),
    "bincount": lambda x: x.detach().abs().long().flatten().bincount(),
    "repeats": lambda x: x.repeat_interleave(x[:, 0].detach().abs().long() + 1, dim=0),
    "branch": lambda x: x * 2 if x.sum().item() > 0 and not torch.equal(x, -x) else x,
    "mode": lambda x: x.detach().round().flatten().repeat(200).mode().values,
    "sampling": lambda x: torch.multinomial(x.detach().softmax(1), 2),
    "solve": lambda x: torch.linalg.solve(x @ x.T + torch.eye(6, device=x.device), x),
    "fft": lambda x: torch.fft.rfft(x).abs(),
    "strided write": lambda x: x.clone().T[::2].mul_(3)._base,
    "bags": lambda x: F.embedding_bag(x.new_tensor([0, 2, 2, 5, 1]).long(), x, x.new_tensor([0, 2]).long()),
    "sampler": lambda x: F.grid_sample(x[None, None], x.reshape(1, 3, 4, 2).tanh(), align_corners=True),
    "ctc": lambda x: F.ctc_loss(x[:, None].log_softmax(2), torch.tensor([1, 2]).int(), [6], [2]),
    "sparse product": lambda x: torch.sparse.mm(x.detach().relu().to_sparse(), x.T),
    "compressed rows": lambda x: x.detach().relu().to_sparse_csr() @ x.T,
    "checkpoint": lambda x: checkpoint(lambda y: F.dropout(y, 0.5).exp(), x, use_reentrant=False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_and_its_gradient(name):
    assert_same_as_on_cpu(FUNCTIONS[name], torch.randn(6, 4) * 2, tolerance=1e-4)


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_training_gives_the_cpus_losses(kind):
    def losses(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(50, 16), nn.LayerNorm(16), nn.Dropout(0.1), nn.Linear(16, 50))
        optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=0.01, **{kind: True})
        found = []
        for _ in range(5):
            tokens = torch.randint(50, (4000,), device=device)
            loss = F.cross_entropy(model(tokens), tokens)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            found.append(loss.item())
        return found

    assert losses("cuda") == pytest.approx(losses("cpu"), rel=1e-6)


@pytest.mark.parametrize("optimizer", [torch.optim.SparseAdam, torch.optim.SGD, torch.optim.Adagrad])
def test_a_sparse_embedding_learns_as_on_the_cpu(optimizer):
    def trained(device):
        torch.manual_seed(0)
        table = nn.Embedding(10, 3, sparse=True).to(device)
        updates = optimizer(table.parameters(), lr=0.1)
        for _ in range(2):  # the second gradient is added to the first
            table(torch.tensor([1, 2, 2], device=device)).square().sum().backward()
            updates.step()
        return table.weight.cpu()

    torch.testing.assert_close(trained("cuda"), trained("cpu"))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_an_encoder_evaluates_padded_batches_on_its_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, batch_first=True), 2).eval()
    batch, padding = torch.randn(2, 4, 16), torch.tensor([[0, 0, 0, 1], [0, 0, 1, 1]]).bool()
    expected = encoder(batch, src_key_padding_mask=padding)
    found = encoder.cuda()(batch.cuda(), src_key_padding_mask=padding.cuda())
    torch.testing.assert_close(found.cpu(), expected)


def test_a_grad_scaler_skips_the_step_that_overflows():
    layer, scaler = nn.Linear(8, 8).cuda(), torch.amp.GradScaler(init_scale=2.0**18)
    optimizer, before = torch.optim.SGD(layer.parameters(), lr=0.1), layer.weight.clone()
    with torch.autocast("cuda"):
        loss = layer(torch.ones(4, 8, device="cuda")).log_softmax(1).sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**17 and torch.equal(layer.weight, before)


def test_a_cuda_generator_repeats_its_numbers_and_leaves_the_cpus_alone():
    generator, state = torch.Generator("cuda"), torch.get_rng_state()
    first, second = (torch.rand(4, device="cuda", generator=generator.manual_seed(5)) for _ in range(2))
    assert torch.equal(first, second)
    assert not torch.equal(first, torch.rand(4, device="cuda", generator=generator))
    assert torch.equal(state, torch.get_rng_state())


def test_setting_back_the_cuda_generator_alone_repeats_its_numbers():
    def draws():
        return [torch.rand(3, device="cuda").tolist(), F.dropout(torch.ones(40, device="cuda")).tolist()]

    first = draws()
    state = torch.cuda.get_rng_state()
    second = draws()
    torch.cuda.set_rng_state(state)
    assert draws() == second != first
    torch.cuda.manual_seed(0)
    assert [draws(), draws()] == [first, second]
    assert draws() not in (first, second)


def test_threads_with_their_own_generators_do_not_disturb_each_other():
    def draws(seed):
        generator = torch.Generator("cuda").manual_seed(seed)
        return [torch.rand(20_000, device="cuda", generator=generator).sum().item() for _ in range(100)]

    state = torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(draws, [1, 2])) == [draws(1), draws(2)]
    assert torch.equal(state, torch.get_rng_state())


def test_an_index_out_of_range_is_an_error_as_on_a_card():
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([9], device="cuda"), torch.ones(3, 2, device="cuda"))
