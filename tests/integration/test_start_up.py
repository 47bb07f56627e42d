"""An import that hangs before any workload's process exists."""

import os
import subprocess
import sys
import uuid

import pytest
from support import measured, survivors, write

from memleak.supervisor.start_up import StartUp

HANGS = "import time\n\ntime.sleep(1000)\n"


def test_a_hanging_import_of_torch_ends_within_the_timeout_and_names_its_line(tmp_path):
    write(tmp_path / "site" / "torch" / "__init__.py", HANGS)
    write(tmp_path / "work.py", "def first(): ...\ndef second(): ...\n")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": path, "MEMLEAK_TEST_MARKER": uuid.uuid4().hex}
    targets = ["work.py:first", "work.py:second"]
    done = measured("run", *targets, "--timeout", 1, cwd=tmp_path, env=environment, timeout=100)
    assert (done.code, len(done.results)) == (3, 2)
    for result in done.results:
        assert "never started, because memleak's own imports hung" in result["reason"]
        assert 'torch/__init__.py", line 3' in result["traceback"]
    assert survivors(environment["MEMLEAK_TEST_MARKER"]) == []


def test_a_start_that_is_at_work_has_longer_but_not_for_ever():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        start_up, hangs = StartUp(process.pid, patience=1, most=7), []
        for _ in range(4):
            for _ in range(20):
                process.stdin.write(b".")
                process.stdout.read(1)
            hangs.append(start_up.hangs(waited=2))
    assert hangs == [False, False, False, True]


@pytest.mark.slow
def test_the_supervisor_s_own_import_under_torchrun_is_bounded(tmp_path):
    write(tmp_path / "torch" / "__init__.py", HANGS)
    program = "from memleak.supervisor import exchange as e; e._IMPORT_SECONDS = 1; e.Exchange(0, 0.1, bool)"
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 3
    assert "Importing torch took over 1 s" in done.stderr and '__init__.py", line 3' in done.stderr
