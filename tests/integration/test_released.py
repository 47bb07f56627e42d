"""What was written for or by an earlier memleak still works. See formats/README.md."""

import json
import shutil
import sys

import pytest
from checkpoint import samples
from support import ROOT, measured, run

from memleak.capture.file import SCHEMA

FORMATS = ROOT / "tests" / "formats"


def test_a_program_for_the_first_release_runs_unchanged(tmp_path):
    done = run([sys.executable, FORMATS / "program-0.1.0.py", tmp_path], cwd=tmp_path)
    assert done.code == 0, done.err


@pytest.mark.slow
def test_its_scenarios_pass_the_gate_against_its_baseline(tmp_path):
    shutil.copy(FORMATS / "program-0.1.0.py", tmp_path / "program.py")
    done = measured("gate", "--baseline", FORMATS / "baseline-0.1.0.json", "program.py", cwd=tmp_path)
    assert done.code == 0, done.err
    assert done.by_function["steady"]["baseline"]["error"] == 0.25
    assert done.by_function["leaking"]["verdict"] == "fail"


@pytest.mark.parametrize(("command", "code"), [("run", 0), ("inspect", 2)])
def test_its_results_render_in_every_format(tmp_path, command, code):
    saved = FORMATS / f"results-0.1.0-{command}.json"
    formats = ("junit", "markdown", "html")
    assert samples.run("report", saved, *(f"--{name}={tmp_path / name}" for name in formats))[0] == code
    for result in json.loads(saved.read_text())["results"]:
        assert all(result["name"] in (tmp_path / name).read_text() for name in formats)


@pytest.mark.skipif(sys.byteorder != "little", reason="a capture has its machine's byte order")
@pytest.mark.filterwarnings("ignore:Python 3.14 will, by default, filter")
@pytest.mark.parametrize("schema", range(1, SCHEMA + 1))
def test_captures_of_every_schema_are_judged(tmp_path, schema):
    shutil.unpack_archive(FORMATS / f"captures-{schema}.tar.xz", tmp_path)
    assert json.loads((tmp_path / "1" / "ending.json").read_text())["schema"] == schema
    code, (result,), _ = samples.run("report", tmp_path)
    (finding,) = result["findings"]
    assert (code, result["steps"], finding["per_step"]) == (1, 195, 12004)
    assert (finding["sites"][0]["file"], finding["sites"][0]["line"]) == ("train.py", 7)
    assert finding["retainers"][0].startswith("kept (list")
