"""Late, periodic and quickening growth, and their healthy look-alikes, on series made by formula."""

import random
from itertools import chain

import pytest

from memleak.analysis.trend import Run, assess

MIB = 2**20


def final(values, **options):
    values = list(values)
    return assess(range(len(values)), values, Run.HAS_ENDED, **options)


@pytest.mark.parametrize("start", [500, 1100, 2200, 2500])
def test_growth_that_starts_late(start):
    trend = final(4096 * max(0, step - start) for step in range(3001))
    assert (trend.state, trend.per_step) == ("growing", 4096)


@pytest.mark.parametrize("start", [2700, 2900, 2980])
def test_growth_in_the_last_steps_is_no_pass(start):
    assert final(4096 * max(0, step - start) for step in range(3001)).state != "flat"


@pytest.mark.parametrize("at", [500, 1500, 2200, 2800])
def test_one_late_allocation_is_no_growth(at):
    assert final(MIB * (step > at) for step in range(3001)).state == "flat"


@pytest.mark.parametrize("epochs", [4, 5, 12])
@pytest.mark.parametrize("period", [10, 75, 1000])
def test_a_rise_in_each_epoch_has_its_period(period, epochs):
    trend = final(MIB * (step // period) for step in range(epochs * period))
    assert (trend.state, trend.period, trend.per_step) == ("growing", period, pytest.approx(MIB / period))


def test_a_third_rise_may_come_after_the_last_step():
    values = [MIB * (step // 100) for step in range(300)]
    assert final(values, after=3 * MIB).period == 100
    assert final(values, after=2 * MIB).state != "growing"


def test_unlike_rises_at_like_intervals_are_not_convicted():
    levels = [0, 64 * MIB, 72 * MIB, 73 * MIB]
    assert final(levels[step // 100] for step in range(400)).state != "growing"


def test_growth_that_speeds_up_has_its_latest_rate():
    trend = final(2 * step**2 for step in range(1025))
    assert trend.state == "growing" and not trend.is_slowing
    assert (trend.per_step, trend.acceleration) == (pytest.approx(4096, rel=0.1), pytest.approx(4, rel=0.05))


@pytest.mark.parametrize("seed", range(40))
def test_teeth_of_any_length_are_no_growth(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(20, 400) for _ in range(rng.randint(3, 30))]
    assert final(4096 * token for token in chain(*map(range, lengths))).state != "growing"


def calls_that_keep(seed, kept):
    """Each call builds a cache token by token. `kept` gives what stays, from the lengths so far."""
    rng = random.Random(seed)
    lengths = [rng.randint(20, 400) for _ in range(rng.randint(8, 30))]
    return (64 * (kept(lengths[:call]) + t) for call, length in enumerate(lengths) for t in range(length))


def test_the_last_calls_result_is_no_growth():
    states = [final(calls_that_keep(seed, lambda lengths: sum(lengths[-1:]))).state for seed in range(100)]
    assert "growing" not in states


def test_all_of_their_results_are():
    states = [final(calls_that_keep(seed, sum)).state for seed in range(100)]
    assert states.count("growing") >= 90


def test_threads_that_start_once_in_a_short_job_are_no_doubt():
    assert final(4 * (step > 68) for step in range(135)).state == "flat"
    assert final(4 * (step > 120) for step in range(135)).state == "doubt"


@pytest.mark.parametrize(("epochs", "state"), [(3, "doubt"), (4, "growing"), (8, "growing")])
def test_what_each_epoch_keeps_shows_in_the_troughs(epochs, state):
    steps = list(range(100 * epochs))
    trend = assess(steps, [2560 * (step % 100) + 51200 * (step // 100) for step in steps], Run.HAS_ENDED)
    assert trend.state == state and (state == "doubt" or trend.per_step == 512)
    assert (
        assess(steps, [2560 * (step % 100) + 51200 * (step > 99) for step in steps], Run.HAS_ENDED).state
        == "flat"
    )


@pytest.mark.parametrize("seed", range(20))
def test_descriptors_grow_though_some_come_and_go(seed):
    chance, steps = random.Random(seed), [0]
    while steps[-1] < 190:
        steps.append(steps[-1] + max(1, round((1 + steps[-1] / 24) * chance.uniform(0.5, 1.5))))
    counts = [step + chance.randrange(3) for step in steps]
    assert assess(steps, counts, Run.HAS_ENDED).state == "growing"
