"""The scoreboard's pages say what was recorded. `make fidelity ARGS=--quick` measures a sample again."""

import pytest
from scoreboard import report
from scoreboard.tables import Run, Table
from support import ROOT


@pytest.fixture(scope="module")
def scores():
    return report.scores()


def test_the_pages_are_those_of_the_recorded_peaks(scores):
    for path, text in report.pages(scores).items():
        assert path.read_text() == text


def test_every_miss_has_a_cause_and_every_cause_a_miss(scores):
    for score in scores:
        assert set(score.misses) == set(score.table.causes), score.table.name


def test_the_readme_makes_its_claim_from_the_scoreboard(scores):
    readme = " ".join((ROOT / "README.md").read_text().split())
    kernels, *recipes = scores
    errors = [abs(error) for score in recipes for error in score.errors]
    close = sum(error <= 0.02 for error in errors)
    assert f"{close} of {len(errors)} within 2 %, and the worst is off by {max(errors) * 100:.1f} %" in readme
    count = f"{kernels.within} of {len(kernels.errors)}"
    assert f"{count} within 0.2 %. The worst is {-kernels.worst * 100:.1f} % too low" in readme


def test_a_score_counts_both_signs_and_leaves_out_a_row_that_set_a_parameter():
    runs = [Run("fitted", 100, scored=False), Run("low", 100, cause="why"), Run("a", 100), Run("b", 100)]
    table = Table("name", "title", "source", "method", "program", "B", 0.02, runs)
    score = report.Score(table, dict(zip(table.rows(), [100, 90, 101, 100], strict=True)))
    assert (score.within, score.median, score.worst) == pytest.approx((2, 0.01, -0.1))
    assert [row.name for row in score.misses["why"]] == ["low"]
