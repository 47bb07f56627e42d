"""What `--vary` takes."""

import pytest

from memleak.fit.knobs import parse_knobs
from memleak.system.errors import UsageError


def test_a_range_is_inclusive():
    knobs = parse_knobs(["batch-size=8..32:8"])
    assert (list(knobs.span.values), knobs.combinations) == ([8, 16, 24, 32], [()])


def test_the_last_range_is_searched_wherever_it_stands():
    knobs = parse_knobs(["length=1..2", "n=1..9", "dtype= bf16 , 007,-1,bf16"])
    assert knobs.span.name == "n"
    assert [dict(one) for one in knobs.combinations[:4]] == [
        *({"length": 1, "dtype": value} for value in ("bf16", "007", -1)),
        {"length": 2, "dtype": "bf16"},
    ]


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["n"], "NAME=LOW"),
        (["n=8"], "or a list"),
        (["n=a,"], "or a list"),
        (["n=1..1,024"], "whole numbers"),
        (["n=1.5..3"], "whole numbers"),
        (["n=9..2"], "9 is above 2"),
        (["n=1..4:0"], "step of 0"),
        (["n=1..4", "n=a,b"], "given twice"),
        (["m=1..999999999999", "n=1..9"], "the most is 64"),
    ],
)
def test_bad_knobs_are_refused(texts, cause):
    with pytest.raises(UsageError, match=cause):
        parse_knobs(texts)
