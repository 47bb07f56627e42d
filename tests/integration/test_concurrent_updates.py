"""Several runs that record one baseline at once."""

import os
import subprocess
import sys

import pytest

from memleak.gate.baselines import load_baseline, update_baseline
from memleak.system import files
from memleak.system.errors import UsageError

WRITER = """
import pathlib, sys
from memleak.gate.baselines import Entry, update_baseline
print(flush=True)
sys.stdin.read()
for number in range(15):
    entry = Entry({"peak_bytes": number}, 8, 5, 1, None, "python", None, "2.6")
    update_baseline(pathlib.Path(sys.argv[1]), {(f"{sys.argv[2]}:{number}", "cpu"): entry})
"""


def test_no_entry_is_lost_and_no_lock_is_left(tmp_path):
    path, pipes = tmp_path / "base.json", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, name], **pipes) for name in "abc"]
    for writer in writers:
        with writer.stdout:
            writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait(100) for writer in writers] == [0, 0, 0]
    assert len(load_baseline(path, None).workloads) == 45
    assert os.listdir(tmp_path) == ["base.json"]


def test_a_lock_that_is_never_released_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LOCK_SECONDS", 0.1)
    with files.updating(tmp_path / "base.json"), pytest.raises(UsageError, match="another run has held"):
        update_baseline(tmp_path / "base.json", {})


def test_the_lock_of_a_killed_run_is_taken_over(tmp_path):
    (tmp_path / ".base.json.lock").touch()
    update_baseline(tmp_path / "base.json", {})
    assert os.listdir(tmp_path) == ["base.json"]
