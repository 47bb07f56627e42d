"""The choice of a plan, the search for the least room, and the imports that runs share."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memleak.agent.fit.requests import least_room, requests_of
from memleak.capture.fit_runs import Length
from memleak.fit.imports import shared_imports
from memleak.fit.knobs import parse_knobs
from memleak.fit.remedies import least_intrusive
from memleak.fit.target import Target

MIB = 1024**2


def choose(names, verdict_of):
    def fits(chosen):
        yield from ()
        return verdict_of(chosen)

    with pytest.raises(StopIteration) as stop:
        next(least_intrusive(names, fits))
    return stop.value.value


@given(st.lists(st.integers(0, 9), min_size=1, max_size=8), st.integers(1, 40))
def test_the_plan_is_the_least_intrusive_of_all_sets_that_fit(savings, excess):
    names = list(range(len(savings)))
    sets = (list(one) for size in names for one in combinations(names, size + 1))
    fitting = [one for one in sets if sum(savings[name] for name in one) >= excess]
    best = min(fitting, key=lambda one: sum(2**name for name in one), default=[])
    assert choose(names, lambda chosen: chosen in fitting) == best


def test_a_remedy_that_does_not_run_beside_the_others_is_passed_over():
    def verdict_of(chosen):
        return None if "c" in chosen and len(chosen) > 1 else len(chosen) > 1

    assert choose(["a", "b", "c"], verdict_of) == ["a", "b"]


@given(st.integers(1, 10**5), st.integers(1, 10**5))
def test_the_least_room_is_enough_and_close(low, more):
    needed = 2 * MIB * (low + more)
    assert needed <= least_room(lambda room: room >= needed, 2 * MIB * low, 2**40) <= 1.004 * needed
    assert least_room(lambda room: room >= needed, 2 * MIB * low, needed - 1) is None


def test_only_steps_that_repeat_are_repeated():
    assert requests_of([b"a", b"b", b"b", b"end"], 5) == b"abbbb"
    assert requests_of([b"a", b"b", b"c", b"end"], 5) == b"abc"
    assert requests_of([b"a", b"b", b"b", b"end"], 2) == b"ab"
    assert requests_of([b"a", b"b", b"end"], Length.LONG) == b"abend"


@pytest.mark.parametrize(
    "barrier", ["os.environ['A'] = '1'", "import settings", "from . import x", "import data.x"]
)
def test_shared_imports_end_where_the_users_code_begins(tmp_path, barrier):
    (tmp_path / "settings.py").touch()
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "x.py").touch()
    (script := tmp_path / "job.py").write_text(
        f"'Trains.'\nimport os\nfrom a.b import c\n{barrier}\nimport torch"
    )
    assert shared_imports(Target(str(script), [], False, parse_knobs([]), None)) == [
        "import os",
        "from a.b import c",
    ]
