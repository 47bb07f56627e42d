"""Heap growth that is small or short, and that no diagnosis has looked at."""

import math

import pytest
from captures import capture_of, recording_of

from memleak.analysis.trend import Run, assess
from memleak.analysis.verdict import judge
from memleak.capture.kinds import NATIVE
from memleak.capture.records import Role, Stop
from memleak.settings import Settings

ENDED = {"stop": Stop.ENDED}


def steady(step):
    return 224 * step


def uneven(step):
    """Its pace drops, which the bytes alone would leave in doubt."""
    return 192 * step + 1500 * min(step // 20, 7)


def ended(steps=200, **options):
    return judge(recording_of(steps, role=Role.SCRIPT, status=ENDED, **options))


@pytest.mark.parametrize(("heap", "rate"), [(steady, 224), (uneven, 192)])
def test_it_fails_when_functions_pile_up_with_it(heap, rate):
    (finding,) = ended(python=heap, not_plain=lambda step: step).findings
    assert finding.per_step == rate and "hooks" in finding.hint


def test_it_is_a_log_when_they_do_not():
    result = ended(python=steady, not_plain=lambda step: 50 * (step > 150) + step % 2)
    assert result.verdict == "pass" and "Python data grows by 224 B" in result.notes[0]
    assert 224 <= result.coverage.smallest_rates["python"] <= 250


def test_it_has_no_verdict_when_they_were_not_counted():
    result = ended(python=steady)
    assert result.verdict == "inconclusive" and "run 405 steps" in result.reason


@pytest.mark.parametrize(
    "options",
    [
        {"python": lambda step: 100 * step + 3000 * (step > 190)},
        {"python": uneven, "settings": Settings(tolerate={"python": 256})},
    ],
)
def test_the_count_convicts_no_rate_that_is_allowed(options):
    assert ended(not_plain=lambda step: step, **options).verdict == "pass"


@pytest.mark.parametrize(("rate", "verdict"), [(1400, "pass"), (14000, "fail")])
def test_a_stage_that_was_freed_counts_once_it_is_more_than_a_queue_of_a_library(rate, verdict):
    assert ended(40, native=lambda step: rate * step * (step < 25)).verdict == verdict


# The native heap of a script that adds its loss to a total. A diagnosis took the rest of its 44 steps.
SAMPLES = {0: 0, 1: 4688, 2: 10848, 3: 16000, 4: 23456, 5: 28576, 6: 34224, 8: 45568, 9: 50176, 10: 55856}
SAMPLES |= {12: 67152, 14: 78512, 16: 92240, 17: 96800, 20: 113184, 22: 124688}


def native(samples):
    capture = capture_of(39, role=Role.SCRIPT, status=ENDED)
    for step, value in samples.items():
        capture.column("native", "host", 64).add(step, value)
    return judge(capture.recording())


def test_one_odd_sample_among_few_does_not_hide_steady_growth():
    (finding,) = native(SAMPLES).findings
    assert finding.per_step == pytest.approx(5650, rel=0.01)


def test_a_heap_that_rises_at_every_sample_has_not_settled():
    uneven = {step: 3000 * step + 1200 * (index % 3) for index, step in enumerate(SAMPLES)}
    assert native(uneven).verdict != "pass"
    assert native({step: uneven[step] for step in (0, 4, 8, 10, 12, 16, 20)}).verdict != "pass"


def test_hooks_that_each_epoch_removes_are_no_pile():
    assert not ended(40, python=lambda step: 500 * (step % 12), not_plain=lambda step: step % 12).findings


@pytest.mark.parametrize("length", [32, 200, 4096])
def test_a_cache_that_fills_is_no_steady_growth(length):
    steps = sorted({round(length * (k / 20) ** 1.5) for k in range(21)})
    for keys in (length / 10, length / 4):
        sizes = [round(5000 * keys * (1 - math.exp(-step / keys))) for step in steps]
        assert assess(steps, sizes, Run.HAS_ENDED, NATIVE.limit).state != "growing"


@pytest.mark.parametrize("steps", range(150, 300, 10))
def test_a_heap_that_each_epoch_empties_is_no_steady_growth(steps):
    assert not ended(steps, native=lambda step: 5000 * (step % 70)).findings


@pytest.mark.parametrize(("heap", "rates"), [(600, []), (50_000, [50_000])])
def test_a_tolerated_tensor_explains_only_its_own_heap(heap, rates):
    kept = {"tensor": lambda step: 4 * step, "blocks": lambda step: step, "native": lambda step: heap * step}
    result = ended(settings=Settings(tolerate={"tensor": 4}), **kept)
    assert [finding.per_step for finding in result.findings] == rates and "tolerated" in result.notes[0]
