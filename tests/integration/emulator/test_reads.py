"""Which reads of a value that was not computed are told of: those that decide a branch or a shape."""

import io
import math

import pytest
import torch
from torch.nn import functional as F

from memleak.emulator.notes import Omission, describe, read_omissions, values_of

pytestmark = pytest.mark.emulator


def outcome(job):
    """Run a job on four unknown floats. Return the result's `values`, and the notes on reads."""
    unknown, before = torch.ones(2**25, device="cuda")[:4].clone(), read_omissions()
    job(unknown)
    omissions = read_omissions() - before
    told = (Omission.UNKNOWN_READ, Omission.UNKNOWN_SHAPE, Omission.PLAUSIBLE)
    notes = [(kind, line) for kind, line in omissions if kind in told]
    assert all(any(line in note for note in describe(omissions)) for _, line in notes)
    return values_of(omissions), notes


def count_of(x):
    return len(x), int((x > 0).sum())


def logs_totals(x):
    total = correct = 0
    for _ in range(2):
        total += x.mean().item() * len(x)
        correct += (x > 0).sum().item()
    print(f"{total / 2:.3f} {100 * correct / 8} {x[0]:.2f}", x, x.long())


def reuses_a_name(x):
    n = (x > 0).sum().item()
    print(n)
    n = 2
    return x[:n]


def uses_the_other_result(x):
    length, _count = count_of(x)
    return x[:length]


def checks_health(x):
    if torch.isnan(x[0]) or torch.isinf(x[0]) or not x.isfinite().all() or not math.isfinite(x[0].item()):
        pytest.fail("This is not the healthy branch")
    assert (x >= 0).all()
    if x.sum() > 1e4:
        raise ValueError
    assert len(x[~x.isnan()]) == 4


def scales_and_clips(x):
    weight, scaler = torch.nn.Parameter(torch.ones(4, device="cuda")), torch.amp.GradScaler()
    optimizer = torch.optim.Adam([weight])
    for _ in range(2):
        scaler.scale((weight * x).sum()).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_([weight], 1.0, error_if_nonfinite=True)
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state[weight]["step"] == 2 and scaler.get_scale() == 2**16


@pytest.mark.parametrize(
    "job",
    [
        logs_totals,
        reuses_a_name,
        uses_the_other_result,
        checks_health,
        scales_and_clips,
        lambda x: torch.save({"x": x}, io.BytesIO()),
        lambda x: torch.full((3,), x[0].item()),
        lambda x: torch.split(x.cpu(), 2),
        lambda x: 1 if x.cpu().element_size() == 4 else 2,
        lambda x: first(x.tolist(), 2),
        lambda x: x[torch.arange(4, device="cuda") > 1],
        lambda x: x.repeat_interleave(x.long() + 1, output_size=4),
        lambda x: F.ctc_loss(x.view(2, 1, 2), torch.ones(1, 1, device="cuda").long(), [2], [1]),
    ],
)
def test_a_read_that_decides_nothing_has_no_note(job):
    assert outcome(job) == ("partial", [])


def test_a_read_in_the_backward_pass_names_the_users_line():
    def job(x):
        x.requires_grad_().register_hook(torch.functional.unique)
        with pytest.raises(RuntimeError, match="changed the size"):
            (x * x).sum().backward()

    [(_, line)] = outcome(job)[1]
    assert line.endswith(f"test_reads.py:{job.__code__.co_firstlineno + 3}")


def keeps_the_best(x):
    loss = x.mean().item()
    best = 1.0
    if round(loss, 2) < best:
        best = loss


def goes_by_the_last_round(x):
    error = 1.0
    while error > 0.5:
        error = float(x.sum())


def branches_on_a_tensor(x):
    if x.any():
        print("some")


def slices_by_a_variable(x):
    kept = (x > 0).sum().item()
    kept = max(kept, 1)
    return x[:kept]


def slices_by_a_result(x):
    _, count = count_of(x)
    return x[:count]


def first(x, count):
    return x[:count]


def slices_in_another_function(x):
    return first(x, int(x.sum()))


def slices_by_an_attribute(x):
    x.count = int(x.sum())
    return x[: x.count]


def masks_on_the_host(x):
    scores = x.cpu().numpy()
    return scores[scores > 0.5]


@pytest.mark.parametrize(
    "job", [keeps_the_best, goes_by_the_last_round, branches_on_a_tensor, lambda x: 1 if x.long()[0] else 2]
)
def test_a_read_that_decides_a_branch_is_told(job):
    values, [(kind, _)] = outcome(job)
    assert (values, kind) == ("unknown-read", Omission.UNKNOWN_READ)


@pytest.mark.parametrize(
    "job",
    [
        slices_by_a_variable,
        slices_by_a_result,
        slices_in_another_function,
        slices_by_an_attribute,
        masks_on_the_host,
        lambda x: x[x > 0.5],
        lambda x: x.masked_select(x > 0.5),
        lambda x: torch.where(x > 0.5),
        lambda x: x.unique(),
        lambda x: x.long().bincount(),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: x[: int(x.sum())],
        lambda x: x[: x.long().sum()],
        lambda x: torch.zeros((x.long().max().item() + 1, 3)),
        lambda x: x.new_zeros(size=[x.long().max().item()]),
        lambda x: torch.zeros(x.long().max()),
        lambda x: F.one_hot(x.long()),
        lambda x: x[:0].split(x.long().tolist()),
        lambda x: [x[:n] for n in x.long().tolist()],
        lambda x: [x.clone() for _ in range(int(x.sum()))],
    ],
)
def test_a_read_that_decides_a_shape_is_told(job):
    values, [(kind, line)] = outcome(job)
    assert (values, kind) == ("unknown-read", Omission.UNKNOWN_SHAPE) and "test_reads.py:" in line


@pytest.mark.parametrize(
    ("source", "kinds"), [("x[0].item()", []), ("int(x.long()[0])", [Omission.UNKNOWN_READ])]
)
def test_without_source_only_a_float_is_taken_for_harmless(source, kinds):
    assert [kind for kind, _ in outcome(lambda x: eval(source))[1]] == kinds
