import pytest
import torch
from checkpoint.samples import masked_bytes, random_slices, random_views, tensors_of
from hypothesis import given, settings

import memleak
from memleak.checkpoints import limits
from memleak.checkpoints.contents import View
from memleak.checkpoints.footprint import Counter, footprint_of, reached_bytes

SIDE = 1_000_000  # a matrix of four terabytes


@given(random_views() | random_slices())
@settings(max_examples=400, deadline=None, derandomize=True)
def test_union_agrees_with_a_byte_mask(case):
    views, nbytes = case
    assert reached_bytes(views) == masked_bytes(views, nbytes)


@given(random_views(itemsizes=(4,)))
@settings(max_examples=60, deadline=None, derandomize=True)
def test_saved_views_agree_with_a_byte_mask(tmp_path_factory, case):
    views, nbytes = case
    path = tmp_path_factory.getbasetemp() / "views.pt"
    torch.save(tensors_of(views, nbytes), path)
    metrics, reached = memleak.inspect_checkpoint(path).metrics, masked_bytes(views, nbytes)
    assert (metrics["tensor_bytes"], metrics["wasted_bytes"]) == (reached, nbytes - reached)


@pytest.mark.parametrize(
    ("views", "elements"),
    [
        ([(7, (SIDE,), (SIDE,))], SIDE),
        ([(7, (SIDE,), (SIDE,)), (5 * SIDE, (SIDE,), (1,))], 2 * SIDE - 1),
        ([(0, (SIDE**2 // 2,), (2,)), (1, (SIDE**2 // 2,), (2,))], SIDE**2),
        ([(0, (3 * SIDE,), (2,)), (0, (2 * SIDE,), (3,))], 4 * SIDE),
        (
            [(0, (SIDE, 10), (SIDE, 1)), (0, (SIDE // 2, SIDE // 2), (2 * SIDE, 2))],
            SIDE**2 // 4 + 15 * SIDE // 2,
        ),
        ([(0, (SIDE, SIDE, SIDE), (0, 1, 0))], SIDE),
        ([(0, (SIDE, SIDE), (3, 2))], 5 * (SIDE - 1) - 1),
    ],
    ids=[
        "column",
        "row and column",
        "interleaved",
        "coprime",
        "grid and band",
        "expanded",
        "dilated windows",
    ],
)
def test_work_does_not_grow_with_size(views, elements):
    counter = Counter()
    assert counter.union(footprint_of(View(*view, 4)) for view in views) == 4 * elements
    assert limits.MAX_OVERLAP_STEPS - counter.steps_left < 1000


def test_work_grows_in_step_with_the_number_of_columns():
    counter, count = Counter(), 2000
    assert (
        counter.union(footprint_of(View(2 * i, (SIDE,), (SIDE,), 4)) for i in range(count))
        == 4 * count * SIDE
    )
    assert limits.MAX_OVERLAP_STEPS - counter.steps_left < 20 * count


def test_views_too_intricate_to_count_are_refused():
    with pytest.raises(memleak.UsageError, match="interleave beyond the limit"):
        reached_bytes([View(0, (10**8,), (10**9 + 7,), 1), View(0, (10**8,), (10**9 + 9,), 1)])
