"""The search, on made-up curves."""

import math
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memleak.fit.search import Reading, next_value


def under_a_limit(curve):
    return lambda value: Reading(value, curve(value) <= 1, curve(value))


def on_a_card(curve, cache=0, stuck=0):
    """The allocator takes a share more than the tensors as `cache`, and can give back all but `stuck`.

    A run that is too large breaks off, so it shows only that it needed more than there is.
    """

    def run(value):
        load = curve(value)
        if load * (1 + stuck) > 1:
            return Reading(value, False, 1 / (1 + stuck), ran_out=True)
        is_pressed = load * (1 + cache) > 1
        return Reading(value, True, load, False, load * (1 + (stuck if is_pressed else cache)), is_pressed)

    return run


def search(values, run, expected=None):
    """Return the answer and the values that were run, and check that runs back the answer."""
    readings = []
    while (value := next_value(values, readings, expected)) is not None:
        assert value in values and value not in [one.value for one in readings]
        readings.append(run(value))
    answer = max((one.value for one in readings if one.fits), default=None)
    above = values[0] if answer is None else answer + values.step
    assert above not in values or any(one.value == above and not one.fits for one in readings)
    return answer, [one.value for one in readings]


def line(edge, fixed=0.3):
    return lambda value: fixed + (1 - fixed) * value / (edge + 0.5)


def parabola(edge):
    return lambda value: 0.2 + 0.2 * value / (edge + 0.5) + 0.6 * (value / (edge + 0.5)) ** 2


def kink(edge):
    """The optimizer's step is the peak until the activations outgrow it."""
    return lambda value: max(0.55, line(edge, 0.4)(value))


@pytest.mark.parametrize("judge", [under_a_limit, on_a_card])
@pytest.mark.parametrize(("shape", "most"), [(line, 5), (parabola, 7)])
def test_a_smooth_curve_takes_about_six_runs(judge, shape, most):
    counts = []
    for edge in range(1, 512):
        answer, tried = search(range(1, 513), judge(shape(edge)))
        assert answer == edge and len(tried) <= most, tried
        counts.append(len(tried))
    assert statistics.mean(counts) <= 6


@pytest.mark.parametrize("judge", [under_a_limit, on_a_card])
def test_a_peak_that_changes_phase_takes_fewer_runs_than_bisection(judge):
    found = {edge: search(range(1, 513), judge(kink(edge))) for edge in range(1, 512)}
    assert all(answer == edge for edge, (answer, _) in found.items())
    assert statistics.mean(len(tried) for _, tried in found.values()) < math.log2(512)


@pytest.mark.parametrize(("cache", "stuck", "most"), [(0.25, 0.25, 5), (0.25, 0.1, 8)])
def test_the_allocators_overhead_is_part_of_the_prediction(cache, stuck, most):
    curve = line(300, fixed=0.1)
    answer, tried = search(range(1, 513), on_a_card(curve, cache, stuck))
    assert curve(answer) <= 1 / (1 + stuck) < curve(answer + 1) and len(tried) <= most, tried


def test_nothing_fits_after_one_run_and_everything_only_once_the_last_has_run():
    assert search(range(8, 513), on_a_card(line(5))) == (None, [8])
    answer, tried = search(range(1, 513), on_a_card(line(9000)))
    assert answer == tried[-1] == 512 and len(tried) <= 4


def test_a_flat_start_does_not_lead_to_a_huge_run():
    _, tried = search(range(1, 10**9), under_a_limit(lambda value: max(0.01, value / 1000)))
    assert max(tried) <= 16 * 1000


def test_loads_from_another_card_save_runs_but_settle_nothing():
    curve, values = line(200), range(1, 513)
    assert search(values, on_a_card(curve), {v: curve(v) for v in (1, 3, 40)}) == (200, [200, 201])
    assert search(values, on_a_card(line(7)), {v: curve(v) for v in (1, 3, 40)})[0] == 7


def test_only_the_steps_of_a_range_are_run():
    assert search(range(128, 65537, 128), on_a_card(parabola(10_000)))[0] == 9984


@given(st.integers(0, 50), st.integers(1, 10**6), st.integers(1, 9), st.floats(0, 1.1), st.integers())
def test_misleading_loads_cost_a_bounded_number_of_runs(low, count, step, share, seed):
    values, noise = range(low, low + count * step, step), random.Random(seed)
    edge = low - 1 + share * count * step

    def run(value):
        if value <= edge:
            return Reading(
                value, True, noise.choice([0, 1, noise.random()]), False, noise.random(), noise.random() < 0.2
            )
        return Reading(value, False, 1 + noise.random(), noise.random() < 0.5)

    answer, tried = search(values, run)
    assert answer == (values[min(count - 1, int((edge - low) // step))] if edge >= low else None)
    assert len(tried) <= 5 * math.log2(count) + 4, tried
