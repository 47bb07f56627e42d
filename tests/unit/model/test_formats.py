"""Files that a release wrote must open whole in every later one. Never edit those in formats/."""

import json
from pathlib import Path

import pytest

from memleak.gate import baselines
from memleak.model import results
from memleak.model.documents import load_report, to_plain

FORMATS = Path(__file__).parents[2] / "formats"


def assert_holds_all_of(opened, saved):
    if isinstance(saved, dict):
        for key, value in saved.items():
            assert_holds_all_of(opened[key], value)
    elif isinstance(saved, list):
        for pair in zip(opened, saved, strict=True):
            assert_holds_all_of(*pair)
    else:
        assert opened == saved


@pytest.mark.parametrize(
    ("name", "newest", "load"),
    [
        ("results", results.SCHEMA, load_report),
        ("baseline", baselines.SCHEMA, lambda path: baselines.load_baseline(path, None)),
    ],
)
def test_a_file_of_every_schema_opens_whole(name, newest, load):
    for schema in range(1, newest + 1):
        path = FORMATS / f"{name}-{schema}.json"
        saved = json.loads(path.read_text())
        assert saved.pop("schema") == schema
        assert_holds_all_of(to_plain(load(path)), saved)


@pytest.mark.parametrize("name", ["results-0.1.0-run", "results-0.1.0-inspect", "baseline-0.1.0"])
def test_what_the_first_release_wrote_opens_whole(name):
    path = FORMATS / f"{name}.json"
    saved = json.loads(path.read_text())
    del saved["schema"]
    opened = load_report(path) if "results" in saved else baselines.load_baseline(path, None)
    assert_holds_all_of(to_plain(opened), saved)
