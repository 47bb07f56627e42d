"""`watch`, `gate` and `fit` on launchers, shell scripts and other commands."""

import json
import os
import sys
import uuid
from pathlib import Path

import pytest
from support import WORKLOADS, measured, memleak, needs_emulator, only_finding, survivors, write

SCRIPT, BIN = WORKLOADS / "launched.py", Path(sys.executable).parent
PATH = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]


def watch(*words, **options):
    return measured("watch", *words, env=PATH | options.pop("env", {}), **options)


def shell(folder, text, first_line="#!/bin/sh\n"):
    (script := write(folder / "job.sh", first_line + text.replace("SCRIPT", str(SCRIPT)))).chmod(0o755)
    return script


def essence(result):
    finding = only_finding(result)
    return finding["message"], finding["sites"][0]["line"], finding["retainers"], result["steps"]


@pytest.fixture(scope="module")
def alone():
    found = essence(watch(SCRIPT, "leak", 120).result)
    assert found[2] == ["kept (list, 120 items) -> Tensor"]
    return found


def test_a_shell_script_gets_the_finding_of_the_script_alone_and_keeps_its_output(tmp_path, alone):
    job = shell(tmp_path, 'python -c "print(1)"\npython SCRIPT "$@"\necho done')
    done = memleak("watch", "--json", tmp_path / "out.json", job, "leak", 120, env=PATH)
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (done.code, done.out, essence(result)) == (1, "1\ndone\n", alone)


def test_the_ranks_of_torchrun_are_ranks_and_each_gets_that_finding(tmp_path, alone):
    done = watch(
        "--capture", tmp_path, "torchrun", "--standalone", "--nproc-per-node", 2, SCRIPT, "leak", 120
    )
    assert [(one["rank"], essence(one)) for one in done.results] == [(0, alone), (1, alone)]
    kept = memleak("report", "--json", "-", tmp_path)
    assert [(one["rank"], essence(one)) for one in kept.results] == [(0, alone), (1, alone)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [["accelerate", "launch", "--cpu"], ["python"], ["-m", "torch.distributed.run", "--standalone"]],
    ids=" ".join,
)
def test_other_launchers_get_that_finding(launcher, alone):
    assert essence(watch(*launcher, SCRIPT, "leak", 120).result) == alone


@pytest.mark.slow
@pytest.mark.parametrize(("habit", "reason"), [("crash", "ValueError: bad label"), ("kill", "was killed")])
def test_the_rank_that_failed_is_blamed_and_not_its_launcher(habit, reason):
    done = watch(*TORCHRUN, SCRIPT, habit, 120)
    assert done.code == 3 and [one["verdict"] for one in done.results] == ["error", "error"]
    assert reason in done.results[1]["reason"] and "rank 1 failed" in done.results[0]["reason"]


@pytest.mark.slow
def test_steps_stop_a_launcher_and_all_its_ranks():
    marker = uuid.uuid4().hex
    done = watch("--steps", 40, *TORCHRUN, SCRIPT, "clean", 10**9, env={"MEMLEAK_TEST_MARKER": marker})
    assert done.code == 0 and [one["steps"] for one in done.results] == [40, 40]
    assert "Traceback" not in done.err and not survivors(marker)


@pytest.mark.slow
def test_each_training_of_a_shell_script_is_judged_and_its_preparation_is_only_named(tmp_path):
    write(tmp_path / "prepare.py", "import torch\ntorch.nn.Linear(2, 2)(torch.ones(2))")
    job = shell(tmp_path, "python prepare.py\npython SCRIPT clean 60\npython SCRIPT leak 60 &", first_line="")
    job.chmod(0o644)
    done = watch("job.sh", cwd=tmp_path)
    assert "prepare.py" in done.results[0]["notes"][-1]
    named = [(Path(one["name"]).name, one["verdict"]) for one in done.results]
    assert named == [("launched.py", "pass"), ("launched.py #2", "fail")]


@pytest.mark.slow
def test_a_command_that_fails_never_passes(tmp_path):
    done = watch(shell(tmp_path, "python SCRIPT exit 60"))
    assert done.code == 3 and done.results[-1]["reason"] == "The command ended with exit code 3."


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["true"], "No process of the command imported torch"),
        (["sh", "-c", "exit 4"], "exit code 4. Nothing was measured"),
        pytest.param(["env", "-u", "MEMLEAK_JOB", "python"], "removed MEMLEAK_JOB", marks=pytest.mark.slow),
        pytest.param(
            ["env", "TORCH_DEVICE_BACKEND_AUTOLOAD=0", "python"], "Unset it", marks=pytest.mark.slow
        ),
    ],
)
def test_it_says_why_nothing_was_measured(words, reason):
    done = watch(*words, "-c", "import time, torch; time.sleep(2)")
    assert done.code == 3 and reason in done.result["reason"]


def test_a_process_that_never_imports_torch_loads_nothing_of_memleak():
    code = "import sys; print([name for name in sys.modules if 'memleak' in name and 'editable' not in name])"
    assert memleak("watch", sys.executable, "-c", code).out == "[]\n"


def test_an_unknown_command_is_bad_usage(tmp_path):
    write(tmp_path / "train.py", "")
    done = memleak("watch", "train", cwd=tmp_path)
    assert done.code == 2 and "no script or command 'train'. Did you mean 'train.py'?" in done.err


@pytest.mark.slow
def test_the_gate_records_each_rank_of_a_command_and_fails_a_rise(tmp_path):
    def gate(width, *flags):
        command = " ".join(map(str, [*TORCHRUN, SCRIPT, "clean", 60, width]))
        return measured("gate", "--script", f"tune={command}", *flags, cwd=tmp_path)

    assert gate(16, "--update").code == 0
    assert [*json.loads((tmp_path / "memleak-baseline.json").read_text())["workloads"]] == [
        "tune (rank 0)",
        "tune (rank 1)",
    ]
    assert gate(16).code == 0
    risen = gate(4096)
    assert risen.code == 1 and {one["findings"][0]["kind"] for one in risen.results} == {"regression"}


@needs_emulator
@pytest.mark.slow
def test_fit_gives_a_command_the_answer_of_its_script(tmp_path):
    def largest(*words):
        options = [
            "--gpu",
            "t4:2GiB",
            "--no-remedies",
            "--vary",
            "rows=500000..2000000:500000",
            "--json",
            "-",
        ]
        done = memleak("fit", *options, *words, "clean", 12, "{rows}", env=PATH)
        assert done.code == 0, done.err
        return done.result["metrics"]["largest_fit"], done.result["metrics"]["peak_bytes"]

    assert largest(shell(tmp_path, 'python SCRIPT "$@"')) == largest(SCRIPT)
