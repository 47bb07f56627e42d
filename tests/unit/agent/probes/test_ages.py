"""The ages of blocks, and their origins, on each kind of device."""

import pytest
import torch
from torch.nn.functional import pad

from memleak.agent.probes import registry
from memleak.agent.probes.ledger import Ledger
from memleak.agent.probes.operators import BackwardPasses, FreshBytes, Uses, next_node

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)]


class Books(Ledger):
    device = name = "cpu"


@pytest.mark.parametrize("device", [*DEVICES, "ledger"])
def test_each_step_counts_for_as_long_as_it_has_a_live_block(device):
    probe = Books() if device == "ledger" else registry.probe_for(registry.resolve(device))

    def allocate():
        tensor = torch.empty(4, device=probe.device)
        if device == "ledger":
            probe.enter(tensor.untyped_storage())
        return tensor

    allocate()
    (generations, turnover, first), kept, seen = probe.end_step(), [], []
    for step in range(6):
        kept = [*kept[-4:], allocate(), allocate()]  # the blocks of three steps
        allocate()
        ages = probe.end_step()
        seen.append((ages[0] - generations, ages[1] - turnover, probe.oldest_since(first)))
        assert ages[2] == first + step + 1
    assert seen == [(1, 0, 1), (2, 0, 2), (3, 0, 3), (3, 3, 3), (3, 6, 3), (3, 9, 3)]


def copied(old):
    new = torch.empty(len(old) + 10, device=old.device)
    new[: len(old)] = old
    return new


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("longer", "is_afresh"),
    [
        (lambda old: torch.cat([old, old.new_ones(10)]), False),
        (lambda old: torch.cat([old * 0.9, old.new_ones(10)]).double().float(), False),
        (lambda old: torch.cat([old.cpu(), torch.ones(10)]).to(old.device), False),
        (lambda old: pad(old, (0, 10)), False),
        (lambda old: old.resize_(len(old) + 10), False),
        (copied, False),
        (lambda old: torch.ones(len(old) + 10, device=old.device).exp() * 2, True),
        (lambda old: torch.tensor([1.0] * (len(old) + 10), device=old.device), True),
        (lambda old: torch.stack([torch.ones((), device=old.device)] * (len(old) + 10)), True),
    ],
)
def test_a_longer_copy_is_told_from_a_block_that_is_made_afresh(device, longer, is_afresh):
    tensor = torch.ones(100, device=device)
    with FreshBytes() as fresh:
        for _ in range(4):
            tensor = longer(tensor)
            fresh.end_step()
        assert fresh.on(device) == 4 * 140 * is_afresh


def test_gradients_and_optimizer_state_are_fresh():
    with FreshBytes() as fresh:
        model = torch.nn.Linear(10, 10, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(10)).sum().backward()
            optimizer.step()
            fresh.end_step()
        assert fresh.on("cpu") == 3 * 400


@pytest.mark.slow
def test_the_observers_leave_compilation_alone(capfd):
    double = torch.compile(lambda rows: torch.cat([rows, rows]).exp(), backend="aot_eager", dynamic=True)
    with FreshBytes() as fresh, Uses():
        for length in (3, 4):
            assert len(double(torch.ones(length, requires_grad=True))) == 2 * length
            fresh.end_step()
    assert "Exception" not in capfd.readouterr().err


def test_a_block_is_used_when_an_operator_is_given_it():
    used, listed, idle = torch.ones(4), torch.ones(4), torch.ones(4)
    with Uses() as uses:
        torch.cat([used + 1, listed])
        assert [tensor.data_ptr() in uses for tensor in (used, listed, idle)] == [True, True, False]


def test_only_a_backward_pass_through_the_nodes_counts():
    weight, first = torch.ones(4, requires_grad=True), next_node()
    watched = weight.exp().sum()
    with BackwardPasses(range(first, next_node())) as passes:
        weight.exp().sum().backward()
        assert not passes.has_run
        watched.backward()
        assert passes.has_run
