"""The composite action's inputs, as people write them in YAML. `make test-action` runs the whole action."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from support import ROOT, run, write


def install(folder, text):
    """Run the action's first step, with an installer that prints its arguments."""
    step = yaml.safe_load((ROOT / "action" / "action.yml").read_text())["runs"]["steps"][0]
    shutil.copy(ROOT / "action" / "with_input.py", folder)
    write(folder / "install.sh", 'printf "%s\\n" "$@"')
    given = {"${{ inputs.install }}": text, "${{ inputs.keep }}": ""}
    variables = {name: given[value] for name, value in step["env"].items()}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return run(
        ["bash", "-ec", step["run"]], folder, variables | {"GITHUB_ACTION_PATH": str(folder), "PATH": path}
    )


@pytest.mark.parametrize(
    "text",
    [
        "torch>=2.9 git+https://example.invalid/a#egg=a .[dev]",
        "'torch>=2.9' \"git+https://example.invalid/a#egg=a\" '.[dev]'",
        "# Pinned.\ntorch>=2.9  # it's CUDA 13\r\ngit+https://example.invalid/a#egg=a \\\n  .[dev]\n",
    ],
    ids=["bare", "quoted", "block"],
)
def test_every_requirement_arrives_without_its_quotes(tmp_path, text):
    done = install(tmp_path, text)
    assert done.out.split("\n") == ["torch>=2.9", "git+https://example.invalid/a#egg=a", ".[dev]", ""], (
        done.err
    )


def test_an_open_quote_fails_the_step(tmp_path):
    done = install(tmp_path, "'torch>=2.9")
    assert (done.code, done.out) == (1, "") and "No closing quotation" in done.err
