"""Runs the steps of action.yml as a runner would, in a new environment. `make test-action` calls this."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import yaml

HERE = Path(__file__).parent.resolve()
WORKLOAD = """
import torch

import memleak


@memleak.scenario
def training(device):
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Linear(30, 4))
    optimizer = torch.optim.AdamW(model.to(device).parameters())

    def step():
        optimizer.zero_grad()
        model(torch.ones(16, 8, 32, 32, device=device)).sum().backward()
        optimizer.step()

    return step
"""


def test_the_gate_runs_without_nvidias_libraries_and_writes_the_summary(tmp_path):
    environment, summary, workload = tmp_path / "venv", tmp_path / "summary.md", tmp_path / "workloads.py"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    workload.write_text(WORKLOAD)
    (tmp_path / "pyproject.toml").write_text('[tool.memleak]\ntargets = ["workloads.py"]\n')
    action = yaml.safe_load((HERE / "action.yml").read_text())
    install, gate = action["runs"]["steps"]
    runner = os.environ | {
        "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "GITHUB_ACTION_PATH": str(HERE),
        "GITHUB_STEP_SUMMARY": str(summary),
        "MEMLEAK_CACHE_DIR": str(tmp_path / "cache"),
    }

    def run(step, **given):
        inputs = {name: spec["default"] for name, spec in action["inputs"].items()} | given
        values = {f"${{{{ inputs.{name} }}}}": value for name, value in inputs.items()}
        variables = runner | {name: values[text] for name, text in step["env"].items()}
        return subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], cwd=tmp_path, env=variables)

    assert run(install, install=f"torch=={metadata.version('torch')}").returncode == 0
    assert not [*environment.rglob("libcublas*"), *environment.rglob("libcudnn*")]
    print(sum(path.lstat().st_size for path in environment.rglob("*")) // 10**6, "MB installed")

    assert run(gate, arguments="--update").returncode == 0
    assert "emulated h100" in json.dumps(json.loads((tmp_path / "memleak-baseline.json").read_text()))
    assert run(gate).returncode == 0
    workload.write_text(WORKLOAD.replace("ones(16", "ones(32"))
    assert run(gate).returncode == 1
    assert "rose from" in summary.read_text() and "emulated h100" in summary.read_text()
