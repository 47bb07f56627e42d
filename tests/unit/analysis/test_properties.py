"""What must hold for any program, on generated histories of blocks."""

from dataclasses import replace

import pytest
from histories import FOR_EVER, Part, Program, measure
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

from memleak.capture.records import Role
from memleak.settings import Settings

MIB = 2**20


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )


sizes = st.sampled_from([4, 100, 12004, MIB])
jitters = st.sampled_from([0, 0.03, 0.1, 0.3])
swings = st.sampled_from([0, 0.1, 0.9])
roles = st.sampled_from([Role.SCRIPT, Role.WORKLOAD])
seeds = st.integers(0, 10**6)


def windows(oldest):
    """Parts whose blocks all go within so many steps."""
    batch = st.builds(
        Part, sizes, lifetime=st.integers(1, 2), size_jitter=swings, widening=st.sampled_from([0, 0, 0.02])
    )
    period, lifetime = st.integers(1, max(1, oldest // 2)), st.integers(2, oldest)
    window = st.builds(Part, sizes, st.just(1) | period, lifetime=lifetime, size_jitter=swings)
    sweep = period.flatmap(
        lambda n: st.builds(Part, sizes, st.just(n), lifetime=st.just(n), widening=st.just(1))
    )
    epoch = st.builds(Part, sizes, epoch=lifetime, size_jitter=swings)
    return batch | window | sweep | epoch


def leaks(steps):
    period = st.just(1) | st.integers(1, max(1, steps // 3))
    start = st.integers(-4, 10) | st.integers(-4, steps)
    return st.builds(
        Part, sizes, period, start, size_jitter=jitters, period_jitter=jitters, is_one_tensor=st.booleans()
    )


@st.composite
def programs(draw):
    steps = draw(st.integers(40, 700))
    one_off = st.builds(
        Part, sizes, st.just(FOR_EVER), st.integers(-4, steps), lifetime=st.integers(1, 2 * steps)
    )
    parts = draw(st.lists(windows(max(2, steps // 3)) | one_off, max_size=3))
    parts += draw(st.lists(leaks(steps), max_size=1))
    return Program(tuple(parts), steps, draw(roles), seed=draw(seeds))


def check_coverage(program):
    result, late_growth = measure(program)
    if result.verdict == "pass":
        assert late_growth <= result.coverage.smallest_rates["tensor"]


@seeded(300)
@given(programs())
def test_a_pass_covers_the_true_late_growth(program):
    check_coverage(program)


@pytest.mark.slow
@seeded(10_000)
@given(programs())
def test_a_pass_covers_the_true_late_growth_of_ten_thousand_histories(program):
    check_coverage(program)


@st.composite
def failures(draw):
    """Scripts whose one leak begins in their first half, and recurs at least five times."""
    steps = draw(st.integers(120, 700))
    start = draw(st.integers(-4, steps // 2))
    period = draw(st.just(1) | st.integers(1, (steps - start) // 6))
    leak = Part(draw(sizes), period, start, is_one_tensor=draw(st.booleans()))
    others = draw(st.lists(windows(steps // 8), max_size=2))
    program = Program((leak, *others), steps, seed=draw(seeds))
    assume(measure(program)[0].verdict == "fail")
    return program


@seeded(150)
@given(failures(), jitters, jitters)
def test_jitter_turns_no_failure_into_a_pass(program, in_sizes, in_periods):
    leak, *others = program.parts
    uneven = replace(leak, size_jitter=in_sizes, period_jitter=in_periods)
    assert measure(replace(program, parts=(uneven, *others)))[0].verdict != "pass"


@seeded(60)
@given(failures(), st.sampled_from([MIB, 2**28, 2**37]))
def test_nor_do_large_weights(program, weights):
    assert measure(replace(program, weights=weights))[0].verdict == "fail"


@seeded(150)
@given(failures(), st.floats(0.01, 0.2), st.booleans(), sizes)
def test_nor_does_a_short_stage_afterwards(program, share, frees_all, size):
    end = program.steps
    first = (replace(part, stop=end, freed_at=end + 1 if frees_all else FOR_EVER) for part in program.parts)
    second = (Part(size, FOR_EVER, end + 1), Part(size, start=end + 1, lifetime=1))
    longer = replace(program, parts=(*first, *second), steps=end + 1 + int(share * end))
    assert measure(longer)[0].verdict != "pass"


@seeded(60)
@given(failures(), st.sampled_from(["python", "native", "graph", "cycle", "resident", "fd"]))
def test_nor_does_accepting_another_resource(program, resource):
    accepting = Settings(tolerate={resource: 2**30})
    assert measure(replace(program, settings=accepting))[0].verdict == "fail"


@st.composite
def bounded_programs(draw):
    """Each has run for more than twice as long as its oldest block lives."""
    steps = draw(st.integers(40, 700))
    parts = draw(st.lists(windows(steps * 2 // 5), min_size=1, max_size=3))
    return Program(tuple(parts), steps, draw(roles), seed=draw(seeds))


@seeded(400)
@given(bounded_programs())
def test_nothing_older_than_a_fixed_window_never_fails(program):
    assert measure(program)[0].verdict != "fail"


@seeded(150)
@given(st.integers(1, 60), st.integers(3, 40), st.floats(0, 1), sizes, swings)
def test_nor_does_a_window_that_has_only_just_filled(period, items, share, size, swing):
    lifetime = period * items
    steps = lifetime + period + 6 + int(share * lifetime)
    window = Part(size, period, start=period, lifetime=lifetime, size_jitter=swing)
    assert measure(Program((window, Part(4096, lifetime=1)), steps))[0].verdict != "fail"
