"""Runs the examples in the manual. docs/architecture.md describes the conventions."""

import dataclasses
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support import ROOT, needs_emulator, run, write

import memleak
from memleak.model.results import Finding, Result
from memleak.settings import Settings

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "CUDA_VISIBLE_DEVICES": "",
}


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def file_name(text):
    match = re.match(r"# (\S+\.\w+)\n", text)
    return match and match[1]


def apply_diff(diff, folder):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
    (path,) = [path for path in folder.glob("*.py") if old in path.read_text()]
    path.write_text(path.read_text().replace(old, new))


def run_console(text, folder):
    command, _, shown = text.removeprefix("$ ").partition("\n")
    done = run(shlex.split(command, comments=True), cwd=folder, env=ENVIRONMENT)
    output = done.out + done.err
    assert done.code == int(command.partition("# exits")[2] or 0), output
    rest = " ".join(output.split())
    for fragment in filter(str.strip, shown.split("...")):
        _, found, rest = rest.partition(" ".join(fragment.split()))
        assert found, f"{fragment!r} is not in:\n{output}"


def pages_with_examples():
    marks = {name: [pytest.mark.slow] for name in ("leaks.md", "peaks.md")}
    marks |= {
        name: [needs_emulator, pytest.mark.slow]
        for name in ("README.md", "fit.md", "ranks.md", "files.md", "out-of-memory.md")
    }
    marks["emulator.md"] = [needs_emulator]
    pages = (page for page in PAGES if "```console" in page.read_text())
    return [pytest.param(page, id=page.name, marks=marks.get(page.name, [])) for page in pages]


@pytest.mark.parametrize("page", pages_with_examples())
def test_the_examples_give_the_output_that_is_shown(page, tmp_path):
    if page.name == "README.md":
        shutil.copy(ROOT / "examples" / "train.py", tmp_path)
    for language, text in blocks_of(page):
        if name := file_name(text):
            write(tmp_path / name, text)
        elif language == "diff":
            apply_diff(text, tmp_path)
        elif language == "console":
            run_console(text, tmp_path)


@pytest.fixture
def ci_project(tmp_path):
    for _, text in blocks_of(ROOT / "docs" / "ci.md"):
        if name := file_name(text):
            write(tmp_path / name, text)
    return tmp_path


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
@pytest.mark.parametrize("job", ["memory", "gpu-memory"])
def test_the_github_job_passes_actionlint(ci_project, job):
    done = run(["actionlint", f".github/workflows/{job}.yml"], cwd=ci_project)
    assert (done.code, done.out + done.err) == (0, "")


@pytest.mark.slow
def test_the_bisect_recipe_finds_the_commit(ci_project):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        done = run(["git", *identity, *arguments], cwd=ci_project)
        assert done.code == 0, done.err

    git("init")
    git("add", ".")
    git("commit", "--message", "Good")
    git("tag", "good")
    git("commit", "--allow-empty", "--message", "Harmless")
    (diff,) = [text for language, text in blocks_of(ROOT / "docs" / "ci.md") if language == "diff"]
    apply_diff(diff, ci_project)
    git("commit", "--all", "--message", "Double the batch")
    git("commit", "--allow-empty", "--message", "Later")
    git("tag", "bad")
    done = run(["sh", "bisect.sh", "good", "bad"], cwd=ci_project, env=ENVIRONMENT)
    assert done.code == 0, done.err
    assert "Double the batch" in done.out.partition("is the first bad commit")[2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], file


def test_the_reference_names_every_setting_field_and_function():
    named = set(re.findall(r"`([\w-]+)", (ROOT / "docs" / "reference.md").read_text()))
    settings = {field.name.replace("_", "-") for field in dataclasses.fields(Settings)}
    fields = {field.name for kind in (Result, Finding) for field in dataclasses.fields(kind)}
    assert (settings | fields | set(memleak.__all__)) - named == set()
