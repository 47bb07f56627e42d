"""Scores memleak and three other leak detectors on the corpus. docs/comparison.md explains the set-up."""

import argparse
import json
import os
import platform
import resource
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
from cleanup import clean_up_on_signals

from memleak.supervisor.fork_server import kill_descendants

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CORPUS = ROOT / "tests" / "corpus"
ENV = ROOT / ".envs" / "rivals"
PYTHON = ENV / "bin" / "python"
PINS = {"psleak": "0.1.7", "python-leak-hunter": "0.1.1", "pytest-memray": "1.11.0", "memray": "1.21.0"}
ENVIRONMENTS = {
    "psleak": {"PYTHONMALLOC": "malloc", "PYTHONUNBUFFERED": "1"},  # as its README asks
    "pytest-memray": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},  # keeps memleak's own plugin out
}
MEMRAY_LIMITS_KIB = (4, 16, 64, 256, 1024)
MAX_ROW_SECONDS = 3600

Answers = dict[str, dict[str, Any]]
Truth = dict[str, bool]


@dataclass(frozen=True)
class Setting:
    tool: str
    label: str
    options: dict[str, Any] = field(default_factory=dict)


# The defaults suit calls that keep no state, so each rival also gets a setting meant for a training
# loop: a warm-up in which caches fill, and about as many steps as memleak takes to convict.
SETTINGS = (
    Setting("memleak", "defaults"),
    Setting("psleak", "defaults"),
    # memleak's allowance for Python objects, 128 B a step, over psleak's longest round of 400 calls.
    Setting("psleak", "tuned", {"settle": 100, "times": 400, "tolerance": 128 * 400}),
    Setting("python-leak-hunter", "defaults"),
    # The default rate, 0.5 objects a call, cannot see something that is kept once in an epoch.
    Setting("python-leak-hunter", "tuned", {"warmup": 100, "iterations": 500, "min_per_call": 0.02}),
    # The marker has no default limit. The one in its docs' example is scored from the same captures.
    Setting("pytest-memray", "64 KiB", {"settle": 100, "loops": 1000, "limit": "64 KB"}),
)


def install() -> None:
    """The rivals see this environment's packages through a .pth file, so all tools run the same torch."""
    if not PYTHON.exists():
        subprocess.run([sys.executable, "-m", "venv", ENV], check=True, timeout=300)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(ENV)}))
    (packages / "project.pth").write_text(f"{sysconfig.get_path('purelib')}\n{ROOT}\n")
    constraints = ROOT / os.environ.get("CONSTRAINTS", "constraints.txt")
    pins = [f"{name}=={version}" for name, version in PINS.items()]
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "--constraint", constraints, *pins], check=True, timeout=900)


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class DidNotRun(Exception):
    """A tool ended without writing its answers."""


def execute(command: list[str | Path], cwd: Path, env: dict[str, str], stdin: str = "") -> Any:
    """Runs a command whose last argument is to be a JSON file, and returns what it wrote there."""
    with tempfile.TemporaryDirectory() as folder:
        output, log = Path(folder, "answers.json"), Path(folder, "log")
        try:
            with log.open("w") as stream:
                subprocess.run(
                    [*command, output],
                    cwd=cwd,
                    env={**env, "TMPDIR": folder},  # a tool that is killed cannot remove its own files
                    input=stdin.encode(),
                    stdout=stream,
                    stderr=stream,
                    timeout=MAX_ROW_SECONDS,
                )
        finally:
            kill_descendants()
        if not output.exists():
            raise DidNotRun(log.read_text()[-4000:])
        return json.loads(output.read_text())


def ask_rival(tool: str, jobs: dict[str, dict[str, Any]], cwd: Path) -> Answers:
    """Each job has the fields of driver.Job."""
    env = {**os.environ, **ENVIRONMENTS.get(tool, {})}
    return execute([PYTHON, HERE / "driver.py", tool], cwd, env, json.dumps(jobs))


def ask_memleak(arguments: Iterable[str], cwd: Path, env: dict[str, str]) -> Answers:
    command = [sys.executable, "-m", "memleak", "run", *arguments, "--device", "cpu", "--json"]
    return {
        result["name"]: {
            "verdict": result["verdict"],
            "detail": " ".join(finding["message"] for finding in result["findings"]) or result["reason"],
            "steps": result["steps"],
        }
        for result in execute(command, cwd, env)["results"]
    }


def score(answers: Answers, truth: Truth) -> dict[str, list[str]]:
    outcomes = {("fail", True): "caught", ("pass", True): "missed"}
    outcomes |= {("fail", False): "false_alarms", ("pass", False): "cleared"}
    names: dict[str, list[str]] = {outcome: [] for outcome in (*outcomes.values(), "no_verdict")}
    for target, leaks in truth.items():
        names[outcomes.get((answers[target]["verdict"], leaks), "no_verdict")].append(target)
    return names


def measure(setting: Setting, truth: Truth) -> dict[str, Any]:
    """Times the whole command, so that every tool pays for its start-up and for one import of torch."""
    wall, cpu = time.monotonic(), cpu_seconds()
    try:
        if setting.tool == "memleak":
            answers = ask_memleak(truth, CORPUS / "cases", dict(os.environ))
        else:
            jobs = {target: {"target": target, "options": setting.options} for target in truth}
            answers = ask_rival(setting.tool, jobs, CORPUS / "cases")
    except DidNotRun as error:
        sys.exit(f"{setting.tool} did not run:\n{error}")
    wall, cpu = time.monotonic() - wall, cpu_seconds() - cpu
    times = {"wall_seconds": round(wall, 1), "cpu_seconds": round(cpu, 1)}
    return {**asdict(setting), **times, **score(answers, truth), "answers": answers}


def at_limit(answers: Answers, limit: int) -> Answers:
    """What pytest-memray's marker says of the same captures at another limit."""
    return {
        target: {"verdict": "fail" if answer["largest_stack_bytes"] >= limit else "pass"}
        if "largest_stack_bytes" in answer
        else answer
        for target, answer in answers.items()
    }


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def render(rows: Sequence[dict[str, Any]], truth: Truth) -> str:
    leaks = sum(truth.values())
    head = [f"Leaks caught, of {leaks}", f"False alarms, of {len(truth) - leaks}", "No verdict"]

    def counts(names: dict[str, Any]) -> list[int]:
        return [len(names[outcome]) for outcome in ("caught", "false_alarms", "no_verdict")]

    def times(row: dict[str, Any]) -> list[str]:
        return [f"{row[clock]:.0f} s" for clock in ("wall_seconds", "cpu_seconds")]

    body = [[row["tool"], row["label"], *counts(row), *times(row)] for row in rows]
    tables = [table(["Tool", "Setting", *head, "Wall time", "CPU time"], body)]
    for row in rows:
        if row["tool"] == "pytest-memray":
            body = [
                [f"{kib:,} KiB", *counts(score(at_limit(row["answers"], kib * 1024), truth))]
                for kib in MEMRAY_LIMITS_KIB
            ]
            tables.append(table(["pytest-memray's limit", *head], body))
    return "\n\n".join(tables)


def describe_machine() -> dict[str, object]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        **PINS,
        **{name: metadata.version(name) for name in ("memleak", "torch", "psutil", "pytest")},
        "python": platform.python_version(),
        "cpu": next(models, platform.machine()),
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
    }


def main() -> None:
    tools = list(dict.fromkeys(setting.tool for setting in SETTINGS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", metavar="NAME", help="only this case; may be repeated")
    parser.add_argument("--tool", action="append", choices=tools, help="only this tool; may be repeated")
    parser.add_argument("--json", type=Path, default=ROOT / "reports" / "rivals.json", metavar="FILE")
    args = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the benchmark needs Linux, to account for every process that a case starts")
    labels = json.loads((CORPUS / "truth.json").read_text())
    if unknown := set(args.case or ()) - {label["case"] for label in labels}:
        parser.error(f"not in the corpus: {', '.join(sorted(unknown))}")
    truth = {
        f"{label['case']}.py:{label['function']}": label["leaks"]
        for label in labels
        if not args.case or label["case"] in args.case
    }

    install()
    clean_up_on_signals()
    args.json.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    for setting in SETTINGS:
        if setting.tool in (args.tool or tools):
            print(f"Running {setting.tool} ({setting.label}) on {len(truth)} functions", file=sys.stderr)
            rows.append(measure(setting, truth))
            # After each row, so that an interrupted run keeps what it has measured.
            args.json.write_text(json.dumps({"environment": describe_machine(), "rows": rows}, indent=1))
    print(render(rows, truth))


if __name__ == "__main__":
    main()
