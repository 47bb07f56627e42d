"""Python growth under 1 KiB a step that no diagnosis has looked at."""

import pytest
from captures import recording_of

from memleak.analysis.verdict import judge
from memleak.recording.records import Stop
from memleak.settings import Settings

ENDED = {"stop": Stop.ENDED}


def steady(step):
    return 224 * step


def uneven(step):
    """Its pace drops, which the bytes alone would leave in doubt."""
    return 192 * step + 1500 * min(step // 20, 7)


def ended(steps=200, **options):
    return judge(recording_of(steps, is_script=True, status=ENDED, **options))


@pytest.mark.parametrize(("heap", "rate"), [(steady, 224), (uneven, 192)])
def test_it_fails_when_functions_pile_up_with_it(heap, rate):
    (finding,) = ended(python=heap, not_plain=lambda step: step).findings
    assert finding.per_step == rate and "hooks" in finding.hint


def test_it_is_a_log_when_they_do_not():
    result = ended(python=steady, not_plain=lambda step: 50 * (step > 150) + step % 2)
    assert result.verdict == "pass" and "Python data grows by 224 B" in result.notes[0]
    assert 128 <= result.coverage.smallest_rates["python"] <= 224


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
