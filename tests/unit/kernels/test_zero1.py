import pytest
import torch
from torch import nn

from memleak.kernels.state_copy import copy_once
from memleak.kernels.zero1 import PartitionedSGD, load_shards, save_shards


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))  # 57 elements, so 2 and 4 ranks pad


def train(model, optimizer, steps):
    for step in steps:
        inputs = torch.randn(4, 5, generator=torch.Generator().manual_seed(step))
        model.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_trains_like_torch_sgd(world_size):
    ours, plain = new_model(), new_model()
    train(ours, PartitionedSGD(ours.parameters(), world_size, lr=0.1), range(6))
    train(plain, torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9), range(6))
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_parameters_become_views_of_equal_partitions():
    model = new_model()
    optimizer = PartitionedSGD(model.parameters(), world_size=4)
    assert {p.untyped_storage().data_ptr() for p in model.parameters()} == {optimizer.flat.data_ptr()}
    assert [len(velocity) for velocity in optimizer.velocities] == [15] * 4


@pytest.mark.parametrize("prepare", [dict, copy_once])
def test_training_resumes_from_the_shards(tmp_path, prepare):
    model = new_model()
    optimizer = PartitionedSGD(model.parameters(), lr=0.1)
    train(model, optimizer, range(3))
    save_shards(prepare(model.state_dict()), tmp_path, 3)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    train(model, optimizer, range(3, 6))

    resumed = new_model(seed=1)
    resumed_optimizer = PartitionedSGD(resumed.parameters(), lr=0.1)
    resumed.load_state_dict(load_shards(tmp_path))
    resumed_optimizer.load_state_dict(torch.load(tmp_path / "optimizer.pt"))
    train(resumed, resumed_optimizer, range(3, 6))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_saved_view_carries_the_whole_buffer(tmp_path):
    model = new_model()
    optimizer = PartitionedSGD(model.parameters())
    for prepare, stored in [(dict, optimizer.flat.nbytes), (copy_once, model[0].bias.nbytes)]:
        save_shards(prepare(model.state_dict()), tmp_path, 4)
        assert load_shards(tmp_path)["0.bias"].untyped_storage().nbytes() == stored
