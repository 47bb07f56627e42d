"""The growth rule on seeded synthetic series, whose answers are known by construction."""

import math
import random
from array import array
from itertools import accumulate

import pytest

from memleak.analysis.growth import Suspect
from memleak.analysis.trend import MAX_STEPS, MIN_ADAPTIVE_STEPS, Run, assess
from memleak.capture.column import Column, read_column
from memleak.capture.kinds import Limit

SEEDS = [*range(80), 525]
MIB = 2**20


def run_adaptively(values, **rule):
    """Review at each doubling, as a session does. Return the last trend and the steps it took."""
    cells = memoryview(array("q", [0] * (1 + 2 * 4096)))
    column, review = Column(cells), MIN_ADAPTIVE_STEPS
    for step, value in enumerate(values):
        column.add(step, int(value))
        if step == review:
            trend = assess(*read_column(cells), run=Run.WAS_CUT if step == MAX_STEPS else Run.GOES_ON, **rule)
            patience = Suspect("tensor", "cpu", trend).patience
            if trend.state == "flat" or (trend.state == "growing" and step >= patience) or step == MAX_STEPS:
                return trend, step
            review *= 2
    raise AssertionError("the series ended")


def steps():
    return range(MAX_STEPS + 1)


def uniform_noise(rng):
    height = rng.choice([8, 4096, MIB])
    return (rng.randint(0, height) for _ in steps())


def bell_noise(rng):
    return (MIB + 1000 * sum(rng.randint(0, 100) for _ in range(4)) for _ in steps())


def held_noise(rng):
    hold = rng.randint(2, 30)
    levels = [rng.randint(0, MIB) for _ in range(MAX_STEPS // hold + 1)]
    return (levels[step // hold] for step in steps())


def window_of_random_sizes(rng):
    width = rng.randint(2, 200)
    totals = [0, *accumulate(rng.randint(1, 4096) for _ in steps())]
    return (totals[step] - totals[max(0, step - width)] for step in steps())


def sawtooth(rng):
    period, phase = rng.randint(2, 500), rng.randint(0, 5)
    return (4096 * ((step + phase) % period) for step in steps())


def plateau(rng):
    fills_at = rng.randint(1, 900)
    return (4096 * min(step, fills_at) for step in steps())


def single_allocation(rng):
    at = rng.randint(1, 2000)
    return (MIB * (step >= at) for step in steps())


def high_water(rng):
    return accumulate((256 * rng.randint(1, 4096) for _ in steps()), max)


def cache_of_random_keys(rng):
    keys, seen = rng.randint(4, 500), set()
    return (seen.add(rng.randrange(keys)) or 4096 * len(seen) for _ in steps())


def evaluation_phases(rng):
    period, length = rng.randint(20, 300), rng.randint(1, 10)
    return (MIB * (step % period >= period - length) for step in steps())


BOUNDED = [
    uniform_noise,
    bell_noise,
    held_noise,
    window_of_random_sizes,
    sawtooth,
    plateau,
    single_allocation,
    high_water,
    cache_of_random_keys,
    evaluation_phases,
]


@pytest.mark.parametrize("shape", BOUNDED)
def test_bounded_series_pass(shape):
    outcomes = {seed: run_adaptively(shape(random.Random(seed)))[0].state for seed in SEEDS}
    assert {seed: state for seed, state in outcomes.items() if state != "flat"} == {}


@pytest.mark.parametrize("shape", [uniform_noise, bell_noise, held_noise, single_allocation, high_water])
@pytest.mark.parametrize("length", [8, 20, 32, 60, 200])
def test_noise_is_not_convicted_by_a_short_run_either(shape, length):
    for seed in SEEDS:
        values = [value for _, value in zip(range(length + 1), shape(random.Random(seed)), strict=False)]
        assert assess(range(length + 1), values, Run.HAS_ENDED).state != "growing", seed


@pytest.mark.parametrize("seed", SEEDS)
def test_steady_growth_that_starts_within_the_minimum_run_is_caught_exactly(seed):
    rng = random.Random(seed)
    size, period = rng.choice([1, 4, 12004, MIB]), rng.choice([1, 1, 2, 10, 25, 100])
    start = rng.randint(1, MIN_ADAPTIVE_STEPS)
    trend, _ = run_adaptively(size * max(0, (step - start) // period + 1) for step in steps())
    assert trend.state == "growing"
    assert trend.per_step == pytest.approx(size / period, rel=1e-6)


@pytest.mark.parametrize("shape", [sawtooth, plateau, single_allocation, evaluation_phases, high_water])
def test_a_small_leak_is_caught_beside_bounded_memory(shape):
    for seed in range(20):
        leaking = (value + 4 * step for step, value in enumerate(shape(random.Random(seed))))
        trend, _ = run_adaptively(leaking)
        assert (trend.state, trend.per_step) == ("growing", pytest.approx(4, rel=0.05)), seed


@pytest.mark.parametrize("shape", [uniform_noise, bell_noise, window_of_random_sizes])
def test_a_leak_is_caught_under_noise(shape):
    for seed in range(20):
        leaking = (value + 1024 * step for step, value in enumerate(shape(random.Random(seed))))
        trend, _ = run_adaptively(leaking)
        assert (trend.state, trend.per_step) == ("growing", pytest.approx(1024, rel=0.2)), seed


@pytest.mark.parametrize(
    "curve",
    [
        lambda step: 2 ** (step + 5).bit_length(),
        lambda step: 100 * 2 ** ((step + 5) // 100).bit_length(),
        lambda step: 1.5 ** math.ceil(math.log(step + 5, 1.5)),
        lambda step: math.isqrt(step),
        lambda step: (step + 5).bit_length(),
        lambda step: step**2,
    ],
    ids=["doubling", "doubling from 100", "by half", "square root", "logarithm", "quadratic"],
)
def test_other_shapes_of_growth_are_caught(curve):
    assert run_adaptively(1024 * curve(step) for step in steps())[0].state == "growing"


def test_leaks_of_random_size_at_random_times_are_caught():
    for seed in range(20):
        rng = random.Random(seed)
        values = accumulate(rng.randint(1, 8191) * (rng.random() < 0.2) for _ in steps())
        trend, _ = run_adaptively(values)
        assert (trend.state, trend.per_step) == ("growing", pytest.approx(819.2, rel=0.35)), seed


def test_the_allowance_is_the_floor():
    rule = {"limit": Limit(128, 1024)}
    assert run_adaptively((128 * step for step in steps()), **rule)[0].state == "flat"
    trend, _ = run_adaptively((144 * step for step in steps()), **rule)
    assert (trend.state, trend.per_step) == ("growing", pytest.approx(144))


def test_a_temporary_in_the_last_sample_leaves_the_rate_exact():
    values = [4 * MIB * step + 8192 * (step in (14, 27, 29, 32)) for step in range(33)]
    assert assess(range(33), values, Run.HAS_ENDED).per_step == 4 * MIB


def test_a_late_rise_is_doubt_when_the_run_cannot_go_on():
    trend = assess(range(41), [MIB * (step > 35) for step in range(41)], Run.HAS_ENDED)
    assert (trend.state, trend.doubt) == ("doubt", "was still rising at step 36")


@pytest.mark.parametrize("epochs", [1.3, 1.9, 2.5, 3.99, 7.5])
def test_a_run_that_ends_within_an_epoch_passes(epochs):
    length = int(500 * epochs)
    assert (
        assess(range(length), [4096 * (step % 500) for step in range(length)], Run.HAS_ENDED).state == "flat"
    )


def test_growth_that_starts_late_in_a_long_run_is_caught():
    values = [4096 * max(0, step - 2800) for step in range(4000)]
    trend = assess(range(4000), values, Run.HAS_ENDED)
    assert (trend.state, trend.per_step) == ("growing", 4096)


@pytest.mark.parametrize(("after", "state"), [(0, "flat"), (4096, "doubt")])
def test_a_short_last_batch_in_a_short_run_is_no_rise_unless_more_stays_after_it(after, state):
    values = [MIB - 4096 * (step == 21) + after * (step > 21) for step in range(36)]
    assert assess(range(36), values, Run.HAS_ENDED).state == state
