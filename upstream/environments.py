"""Install the released libraries under .envs/, and run memleak there.

One virtual environment has memleak and today's releases, and sees the torch of the Python that runs this.
Each older DeepSpeed has a folder of its own that goes ahead of it on the import path.
"""

import json
import os
import shutil
import site
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVS = ROOT / ".envs"
REPORTS = ROOT / "reports" / "upstream"
PYTHON = ENVS / "today" / "bin" / "python"
# Named outright, so that no library's range makes pip look at another build.
TORCH = f"torch=={metadata.version('torch')}"

TODAY = [
    "accelerate==1.16.0",
    "bitsandbytes==0.50.2",
    "datasets==5.2.0",
    "deepspeed==0.20.3",
    "lightning==2.6.6",
    "peft==0.22.0",
    "torchvision",  # pip takes the one that was built for this torch
    "transformers==5.27.1",
    "trl==1.21.0",
]
OLDER = {
    "deepspeed-0.9.1": ["deepspeed==0.9.1", "pydantic<2"],
    "deepspeed-0.9.2": ["deepspeed==0.9.2", "pydantic<2"],
    "deepspeed-0.15.4": ["deepspeed==0.15.4"],
    "deepspeed-0.16.0": ["deepspeed==0.16.0"],
}


class NotShown(Exception):
    """A claim does not hold, or could not be put to the test."""


@dataclass(frozen=True)
class Run:
    exit_code: int
    results: list[dict]


def _is_current(stamp: Path, recipe: list[str]) -> bool:
    return stamp.is_file() and stamp.read_text() == repr(recipe)


def _install(python: Path, arguments: list[str], stamp: Path, recipe: list[str]) -> None:
    """Run pip, and leave the stamp only if it succeeds, so that a broken install is made again."""
    folder = stamp.parent
    print(f"Installing into {folder.relative_to(ROOT)}", file=sys.stderr, flush=True)
    pip = [python, "-m", "pip", "install", "--quiet", "--use-pep517"]
    if subprocess.run([*pip, *arguments]).returncode:
        raise NotShown(f"pip could not install into {folder.relative_to(ROOT)}.")
    stamp.write_text(repr(recipe))


def prepare(name: str, requirements: Sequence[str], torch: str = TORCH) -> Path:
    """Make an environment with memleak and these, and return its Python. Only another torch is downloaded."""
    folder, shared = ENVS / name, site.getsitepackages() if torch == TORCH else []
    python = folder / "bin" / "python"
    stamp, recipe = folder / ".libraries", [sys.version, str(ROOT), torch, *shared, *requirements]
    if not _is_current(stamp, recipe):
        if subprocess.run([sys.executable, "-m", "venv", "--clear", folder]).returncode:
            raise NotShown(f"{folder.relative_to(ROOT)} could not be created.")
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "shared.pth").write_text("\n".join(shared))
        _install(python, [torch, *requirements], stamp, recipe)
    stamp, recipe = folder / ".memleak", [(ROOT / "pyproject.toml").read_text()]
    if not _is_current(stamp, recipe):
        _install(python, [torch, "--editable", str(ROOT)], stamp, recipe)
    return python


def prepare_today() -> None:
    prepare("today", TODAY)


def _prepare_older(release: str) -> Path:
    folder = ENVS / release / "site-packages"  # by that name, memleak knows it is not the user's code
    stamp, recipe = folder / ".libraries", [sys.version, *OLDER[release]]
    if not _is_current(stamp, recipe):
        shutil.rmtree(folder, ignore_errors=True)
        _install(PYTHON, ["--no-deps", "--target", str(folder), *OLDER[release]], stamp, recipe)
    return folder


def memleak(
    label: str, command: str, *arguments: str, release: str | None = None, launcher: Sequence[str] = ()
) -> Run:
    """Run one memleak command, and keep its JSON and its output in reports/upstream/ under `label`."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["CUDA_VISIBLE_DEVICES"] = ""  # a real card is never used; an emulated one ignores this
    # A library that this Python has already is not installed again, and has its commands here.
    variables["PATH"] = os.pathsep.join(
        [str(PYTHON.parent), str(Path(sys.executable).parent), variables["PATH"]]
    )
    if release:
        variables["PYTHONPATH"] = str(_prepare_older(release))
    REPORTS.mkdir(parents=True, exist_ok=True)
    report, log = REPORTS / f"{label}.json", REPORTS / f"{label}.log"
    report.unlink(missing_ok=True)
    print(f"[{release or 'today'}] memleak {command} {' '.join(arguments)}", file=sys.stderr, flush=True)
    with log.open("w") as output:
        finished = subprocess.run(
            [*(launcher or [PYTHON]), "-m", "memleak", command, "--json", report, *arguments],
            cwd=ROOT,
            env=variables,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    if finished.returncode not in (0, 1) or not report.is_file():
        raise NotShown(f"memleak exited with {finished.returncode}. See {log.relative_to(ROOT)}.")
    return Run(finished.returncode, json.loads(report.read_text())["results"])
