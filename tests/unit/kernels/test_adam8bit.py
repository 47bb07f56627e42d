import pytest
import torch
from torch import nn

from memleak.kernels.adam8bit import BLOCK, Adam8bit, dequantise_blocks, quantise_blocks


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 3))


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        inputs = torch.randn(32, 20, generator=torch.Generator().manual_seed(step))
        model.zero_grad()
        loss = (model(inputs) - inputs[:, :3]).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def test_each_value_gets_the_nearest_code_of_its_own_block():
    torch.manual_seed(0)
    values = torch.cat([torch.randn(BLOCK) * 1e4, torch.zeros(BLOCK), torch.randn(10) * 1e-4])
    codebook = torch.linspace(-1, 1, 256)
    codes, scales = quantise_blocks(values, codebook)
    assert (codes.dtype, len(codes)) == (torch.uint8, len(values))
    assert scales.tolist() == [block.abs().max() for block in values.split(BLOCK)]
    half_steps = scales.repeat_interleave(BLOCK)[: len(values)] / 255
    assert ((dequantise_blocks(codes, scales, codebook) - values).abs() <= 1.001 * half_steps).all()


def test_first_step_equals_torch_adam():
    ours, plain = new_model(), new_model()
    train(ours, Adam8bit(ours.parameters(), lr=0.01), range(1))
    train(plain, torch.optim.Adam(plain.parameters(), lr=0.01), range(1))
    torch.testing.assert_close(flat(ours), flat(plain))


def test_training_stays_close_to_torch_adam():
    ours, plain = new_model(), new_model()
    losses = train(ours, Adam8bit(ours.parameters(), lr=0.01), range(60))
    plain_losses = train(plain, torch.optim.Adam(plain.parameters(), lr=0.01), range(60))
    assert losses[-1] < losses[0] / 10
    assert losses == pytest.approx(plain_losses, rel=0.05)
    assert (flat(ours) - flat(plain)).norm() < 0.03 * (flat(plain) - flat(new_model())).norm()


@pytest.mark.parametrize("move_to_device", [True, False])
def test_training_after_a_reload_matches_training_without_one(tmp_path, move_to_device):
    model = new_model()
    optimizer = Adam8bit(model.parameters(), lr=0.01)
    train(model, optimizer, range(5))
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "checkpoint.pt")
    train(model, optimizer, range(5, 10))

    weights, state = torch.load(tmp_path / "checkpoint.pt")
    for _ in range(2):  # the second pass would differ if training had written into `state`
        resumed = new_model()
        resumed.load_state_dict(weights)
        resumed_optimizer = Adam8bit(resumed.parameters(), lr=0.01)
        resumed_optimizer.load_state_dict(state, move_to_device=move_to_device)
        train(resumed, resumed_optimizer, range(5, 10))
        assert torch.equal(flat(resumed), flat(model))


def test_state_of_another_model_is_refused():
    model = new_model()
    optimizer = Adam8bit(model.parameters())
    train(model, optimizer, range(1))
    with pytest.raises(ValueError, match="parameter 0 does not fit"):
        Adam8bit(nn.Linear(2, 2).parameters()).load_state_dict(optimizer.state_dict())
