"""Which configuration applies, and values that could be read in two ways."""

import pytest
from support import write

from memleak.settings import Settings, Tolerance, load_settings
from memleak.system.errors import UsageError


def test_the_nearest_file_that_has_the_table_applies(tmp_path):
    write(tmp_path / "pyproject.toml", "[tool.memleak.limits]\npeak_bytes = 1000\n")
    inner = write(tmp_path / "plugin" / "pyproject.toml", '[project]\nname = "memleak-plugin"\n')
    assert load_settings(inner.parent).limits == {"peak_bytes": 1000}
    write(inner, "[tool.memleak]\n")
    assert load_settings(inner.parent).limits == {}


@pytest.mark.parametrize("typed", ["0,5%", " 0,5 % "])
def test_a_decimal_comma_in_a_tolerance_is_refused_with_both_readings(typed):
    with pytest.raises(UsageError, match=r"'0\.5%'.*'5%,0B'"):
        Settings().updated(tolerance={"default": typed})
    both = Settings().updated(tolerance={"one": "0.5%", "other": "5%,0B"}).tolerance
    assert both == {"one": Tolerance(0.005, 0), "other": Tolerance(0.05, 0)}


@pytest.mark.parametrize(
    ("scripts", "problem"),
    [
        ({"a:b": "train.py"}, "not a valid script name"),
        ({"a": "train.py 'x"}, "closing quotation"),
        ({"a": "-m"}, "no module"),
    ],
)
def test_a_bad_script_is_refused(scripts, problem):
    with pytest.raises(UsageError, match=problem):
        Settings().updated(scripts=scripts)
