"""Reads the manifest, and installs the releases that it pins under .envs/bugs."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
WORKLOADS = HERE / "cases"
ENVS = ROOT / ".envs" / "bugs" / sys.implementation.cache_tag
SIDES = ("buggy", "fixed")
METRICS = {"growth": None, "retained": "retained_bytes", "peak": "step_peak_bytes"}


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    report: str
    cause: str
    buggy: list[str]  # the release with the bug, and then any pins that only it needs
    fixed: list[str]
    needs: list[str]  # pins that both releases need, beyond the project's own environment
    confirmed: dict[str, object]  # what confirm.py measured
    limit: int | None = None

    @property
    def target(self) -> str:
        return f"{self.name}.py:workload"

    def folders(self, side: str) -> list[str]:
        """What goes first on the import path, installed if it is not there yet."""
        return [str(install(pin)) for pin in (*getattr(self, side), *self.needs)]

    def environment(self, side: str) -> dict[str, str]:
        """This checkout comes next, so that its memleak is the one that is scored."""
        return {**os.environ, "PYTHONPATH": os.pathsep.join([*self.folders(side), str(ROOT)])}


def load(names: Iterable[str] | None = None) -> list[Case]:
    cases = [Case(**entry) for entry in json.loads((HERE / "manifest.json").read_text())]
    if unknown := set(names or ()) - {case.name for case in cases}:
        sys.exit(f"Not in the manifest: {', '.join(sorted(unknown))}")
    return [case for case in cases if not names or case.name in names]


def install(pin: str) -> Path:
    """Each pin has a folder of its own, so that cases share what they have in common."""
    folder = ENVS / pin.replace("==", "-") / "site-packages"  # by that name, it is not the user's code
    if not folder.is_dir():
        print(f"Installing {pin}", file=sys.stderr)
        partial = folder.with_name("partial")
        shutil.rmtree(partial, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        command = [*pip, "--no-deps", "--target", partial, pin]
        finished = subprocess.run(command, capture_output=True, text=True, timeout=900)
        if finished.returncode:
            sys.exit(f"pip could not install {pin}:\n{finished.stderr[-2000:]}")
        partial.rename(folder)
    return folder
