"""How long the commands take, against importing torch."""

import pytest
from commands import MEMLEAK, Command, compare

from memleak.settings import load_settings

PYTEST = "import pytest; sys.exit(pytest.main(sys.argv[1:]))"


@pytest.mark.parametrize("argument", ["--help", "list"])
def test_start_up(benchmark, argument):
    assert compare(benchmark, Command(MEMLEAK, argument), Command("import torch")) <= 0.2


def test_the_five_built_ins(benchmark):
    built_ins = Command(MEMLEAK, "run", *load_settings().targets)
    assert compare(benchmark, built_ins, Command("import torch"), rounds=3) <= 15


def test_a_suite_without_markers(benchmark, tmp_path):
    (tmp_path / "test_plain.py").write_text("def test_plain():\n    assert 1 + 1 == 2\n")
    active, inactive = Command(PYTEST, tmp_path), Command(PYTEST, tmp_path, "-p", "no:memleak")
    compare(benchmark, active, inactive, rounds=20)
    assert active.seconds - inactive.seconds <= 0.030
