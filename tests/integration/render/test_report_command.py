import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from render import samples
from render.browser import CHROMIUM
from render.samples import healthy, leaking, report

from memleak.cli import main
from memleak.model.documents import dump_report
from memleak.render import html, junit, markdown


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(*results):
    Path("result.json").write_text(dump_report(report(*results)))
    return report(*results)


def memleak_report(*arguments):
    return CliRunner().invoke(main, ["report", *arguments])


def test_every_format_is_the_same_from_saved_json():
    saved = save(*samples.every_status(), samples.regressed(), samples.awkward())
    run = memleak_report("result.json", "--html", "out/a.html", "--junit", "a.xml", "--markdown", "a.md")
    assert run.exit_code == 1
    assert "train.py:31" in run.stdout
    for file, renderer in {"out/a.html": html, "a.xml": junit, "a.md": markdown}.items():
        same = Path(file).read_text(encoding="utf-8") == renderer.render(saved)  # a diff of megabytes is slow
        assert same, file


@pytest.mark.parametrize(
    ("result", "code"), [(healthy(), 0), (leaking(ok=True), 0), (leaking(), 1), (samples.crashed(), 3)]
)
def test_the_exit_code_is_that_of_the_saved_run(result, code):
    save(result)
    assert memleak_report("result.json").exit_code == code


def test_a_report_on_standard_output_stands_alone():
    saved = save(leaking())
    run = memleak_report("result.json", "--markdown", "-")
    assert run.stdout == markdown.render(saved)
    assert "FAIL" in run.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "Cannot read"),
        ("{", "not valid JSON"),
        ('{"schema": 99}', "newer"),
        ('{"schema": 1}', "is missing"),
    ],
)
def test_unreadable_input_is_one_line_and_exit_2(content, cause):
    if content:
        Path("result.json").write_text(content)
    run = memleak_report("result.json")
    (line,) = run.stderr.splitlines()
    assert run.exit_code == 2
    assert cause in line


def test_the_saved_result_is_never_overwritten():
    saved = save(healthy())
    assert memleak_report("result.json", "--html", "./result.json").exit_code == 2
    assert Path("result.json").read_text() == dump_report(saved)


@pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
def test_the_picture_in_the_docs_can_be_remade():
    save(leaking(), healthy())
    script = Path(__file__).parents[3] / "docs" / "images" / "capture.py"
    subprocess.run([sys.executable, script, "result.json", "--out", "report.png"], check=True)
    assert Path("report.png").read_bytes().startswith(b"\x89PNG")
    assert Path("report.png").stat().st_size > 20_000  # a blank picture compresses to far less
