"""Runs memleak as a user would."""

import json
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

import psutil
import pytest
import torch
from packaging.version import Version

ROOT = Path(__file__).parents[1]
WORKLOADS = Path(__file__).parent / "workloads"
MEMLEAK = [sys.executable, "-m", "memleak"]

HAS_SIM = hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend")
_CUDNN = next((one.version for one in distributions() if one.name.startswith("nvidia-cudnn-cu")), "0")
needs_heuristics = pytest.mark.skipif(Version(_CUDNN) < Version("9.8"), reason="this cuDNN needs a GPU")
needs_sim = pytest.mark.skipif(not HAS_SIM, reason="this torch has no Python backends")
needs_emulator = pytest.mark.skipif(not torch.version.cuda, reason="the emulator needs a CUDA build of torch")


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def results(self):
        assert self.out, self.err
        return json.loads(self.out)["results"]

    @property
    def result(self):
        (only,) = self.results
        return only

    @property
    def by_function(self):
        return {result["name"].rpartition(":")[2]: result for result in self.results}


def run(command, cwd=None, env=None, timeout=400):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def memleak(*arguments, **options):
    return run([*MEMLEAK, *arguments], **options)


def measured(command, *arguments, **options):
    """Run a command on the CPU, unless the arguments say otherwise, with JSON on standard output."""
    return memleak(command, "--device", "cpu", "--json", "-", *arguments, **options)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def files_in(folder):
    """Return what is below a folder, less memleak's own: bytes, mode and time, or a link's target."""

    def state(path):
        status = path.lstat()
        if path.is_symlink():
            return os.readlink(path)
        return (path.read_bytes(), status.st_mode, status.st_mtime_ns) if path.is_file() else status.st_mode

    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*")}
    return {
        name: state(path) for name, path in paths.items() if not re.search(r"\.memleak-|__pycache__", name)
    }


def only_finding(result):
    assert result["verdict"] == "fail", result["reason"] or result["notes"]
    (finding,) = result["findings"]
    return finding


def survivors(marker):
    """Return the live processes that inherited MEMLEAK_TEST_MARKER=marker."""
    found = []
    for process in psutil.process_iter():
        try:
            if (
                process.environ().get("MEMLEAK_TEST_MARKER") == marker
                and process.status() != psutil.STATUS_ZOMBIE
            ):
                found.append(process.cmdline())
        except psutil.Error:
            continue
    return found


def python(code, *arguments, **options):
    """Run a program in a process of its own, and return the JSON that it prints."""
    done = run([sys.executable, "-c", textwrap.dedent(code), *arguments], **options)
    assert done.code == 0, done.err
    return json.loads(done.out)
