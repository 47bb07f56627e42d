"""Every command that emulates, and `fit`, leaves the program's files as they were."""

import json
import os
import shutil
import subprocess
import sys
import time
import uuid

import pytest
from support import MEMLEAK, WORKLOADS, files_in, memleak, needs_emulator, run, survivors, write

GPU = ["--gpu", "t4"]
SAVED = {"last.pt", "train.log", "out/best.safetensors", "out/checkpoint-8/model.safetensors"}
slow = pytest.mark.slow


@pytest.fixture
def project(tmp_path):
    for name in ("last.pt", "train.log", "out/best.safetensors", "out/checkpoint-1/model.safetensors"):
        write(tmp_path / name, "weeks of training\n")
    shutil.copy(WORKLOADS / "resumes.py", tmp_path)
    return tmp_path


def assert_is_unharmed(project, before, new=()):
    after = files_in(project)
    assert {name: after.get(name) for name in before} == before
    assert after.keys() - before.keys() == {"new.csv", *new}


def set_aside(project, folder):
    runs = (project / folder).glob("run-*")
    return {name for one in runs for name, state in files_in(one).items() if type(state) is tuple}


@needs_emulator
@pytest.mark.parametrize(
    ("command", "code"),
    [
        (["watch", "--capture", "out", "resumes.py", "at-exit"], 0),
        pytest.param(["watch", "resumes.py", "killed"], 3, marks=slow),
        pytest.param(["watch", "--ranks", "2", "resumes.py"], None, marks=slow),  # its ranks race to save
        pytest.param(["run", "--steps", "32", "resumes.py:train"], 0, marks=slow),
        pytest.param(["gate", "--update", "--steps", "32", "resumes.py:train"], 0, marks=slow),
    ],
    ids=lambda value: " ".join(value) if type(value) is list else "",
)
def test_an_emulated_run_with_skipped_values_changes_nothing(project, command, code):
    before = files_in(project)
    done = memleak(command[0], *GPU, "--json", "out/report.json", *command[1:], cwd=project)
    assert code in (None, done.code), done.err
    assert (project / "out/1/main.capture").exists() == ("--capture" in command)
    shutil.rmtree(project / "out/1", ignore_errors=True)
    assert_is_unharmed(project, before, ["out/report.json", *["memleak-baseline.json"] * ("gate" in command)])
    (folder,) = {one["set_aside"] for one in json.loads((project / "out/report.json").read_text())["results"]}
    assert set_aside(project, folder) >= SAVED | ({"late.pt"} if "at-exit" in command else set())
    assert (done.out + done.err).count(folder) == 1


@needs_emulator
@slow
@pytest.mark.parametrize("arguments", [["resumes.py", "exact"], ["--write-files", "resumes.py"]])
def test_the_files_stand_if_the_values_are_exact_or_on_request(project, arguments):
    done = memleak("watch", *GPU, "--json", "-", *arguments, cwd=project)
    assert (done.code, done.result["set_aside"], list(project.glob(".memleak*"))) == (0, None, [])
    assert (project / "last.pt").read_bytes().startswith(b"PK") and not (
        project / "out/checkpoint-1"
    ).exists()


@needs_emulator
@slow
def test_ranks_under_torchrun_share_one_log(project):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        for turn in range(2):
            if dist.get_rank() == turn:
                torch.save(torch.ones(2**24 + 1 if turn else 1, device="cuda")[:1].sum().cpu(), "last.pt")
            dist.barrier()
        open("new.csv", "w")
    """
    write(project / "ranks.py", script)
    before = files_in(project)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--local-addr",
        "127.0.0.1",
    ]
    done = run([*torchrun, "-m", "memleak", "watch", *GPU, "--json", "-", "ranks.py"], cwd=project)
    assert_is_unharmed(project, before)
    assert [set_aside(project, one["set_aside"]) for one in done.results] == [{"last.pt"}] * 2


@needs_emulator
def test_emulate_ends_with_memleak_and_the_next_start_puts_things_back(project):
    before, marker = files_in(project), uuid.uuid4().hex
    command = [*MEMLEAK, "emulate", *GPU, "sh", "-c", f"{sys.executable} resumes.py waits; true"]
    environment = os.environ | {"MEMLEAK_TEST_MARKER": marker}
    with subprocess.Popen(command, cwd=project, env=environment, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.kill()
    deadline = time.monotonic() + 30
    while survivors(marker) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert survivors(marker) == [] and files_in(project)["last.pt"] != before["last.pt"]
    said = memleak("list", cwd=project).err
    assert_is_unharmed(project, before)
    (folder,) = project.glob(".memleak-*")
    assert "was killed" in said and folder.name in said and set_aside(project, folder) == SAVED


@needs_emulator
@pytest.mark.parametrize(
    "command",
    [
        ["pytest", "--memleak-gpu", "t4"],
        pytest.param(["pytest", "--memleak-gpu", "t4", "-n", "1"], marks=slow),
        pytest.param(["memleak", "emulate", *GPU, sys.executable, "-m", "pytest"], marks=slow),
    ],
    ids=["itself", "xdist", "emulate"],
)
def test_pytest_takes_back_the_tests_files_and_keeps_its_reports(project, command):
    test = """
        import atexit, pytest, resumes, torch

        @pytest.mark.memleak_peak("1 GiB")
        def test_trains(tmp_path):
            torch.save(model := next(resumes.train()).cpu(), tmp_path / "own.pt")
            atexit.register(torch.save, model, "last.pt")
    """
    write(project / "test_it.py", test)
    before = files_in(project)
    write(project / "junit.xml", "an earlier report")
    reports = [
        "--junit-xml",
        "junit.xml",
        "--memleak-json",
        "report.json",
        "-pno:cacheprovider",
        "-pno:benchmark",
    ]
    environment = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    done = subprocess.run(
        [sys.executable, "-m", *command, *reports], cwd=project, env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stdout
    assert_is_unharmed(project, before, ["junit.xml", "report.json"])
    (result,) = json.loads((project / "report.json").read_text())["results"]
    assert set_aside(project, result["set_aside"]) >= SAVED and result["set_aside"].encode() in done.stdout
    assert "test_trains" in (project / "junit.xml").read_text()


@needs_emulator
@slow
def test_the_report_of_a_command_under_emulate_stands(project):
    inexact = "import torch; torch.ones(2**25, device='cuda'); torch.save(1, 'a.pt')"
    inner = f'{sys.executable} -c "{inexact}" && {sys.executable} -m memleak inspect --json out.json a.pt'
    (project / "out.json").touch()
    assert memleak("emulate", *GPU, "sh", "-c", inner, cwd=project).code == 0
    (folder,) = project.glob(".memleak-*")
    assert set_aside(project, folder) == {"a.pt"} and "a.pt" in (project / "out.json").read_text()


UPLOADS = """
import huggingface_hub as hub
from huggingface_hub import upload_folder
def attempt():
    for upload in (upload_folder, hub.HfApi().upload_folder, hub.upload_file, hub.create_commit):
        try:
            upload()
        except (RuntimeError, TypeError) as error:
            print("refused" if "--write-files" in str(error) else "let through")
"""


@needs_emulator
@slow
def test_an_upload_is_refused_once_values_are_skipped(tmp_path):
    code = f"{UPLOADS}import torch\nattempt()\ntorch.ones(2**25, device='cuda')\nattempt()"
    done = memleak("emulate", *GPU, sys.executable, "-c", code, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert done.out.splitlines() == ["let through"] * 4 + ["refused"] * 4


def test_each_run_of_fit_starts_from_the_same_files_on_any_device(project):
    script = f"""
import os, subprocess, sys, torch, resumes
assert open("last.pt").read() == "weeks of training\\n" and not os.path.exists("new.csv")
try:
    for _ in resumes.train("cpu", int(sys.argv[1])):
        pass
finally:
    torch.save(3, "stopped.pt")
    subprocess.run([sys.executable, "-c", {UPLOADS + "attempt()"!r}])
"""
    write(project / "stops.py", script)
    before, limit = files_in(project), ["--device", "cpu", "--limit", "peak_bytes=1MiB", "--show-output"]
    arguments = [*limit, "--json", "-", "--vary", "n=1..2", "stops.py", "{n}"]
    done = memleak("fit", *arguments, cwd=project, env={"HF_HUB_OFFLINE": "1"})
    # Each value has a short run, and the answer a long one.
    assert (done.code, done.result["metrics"]["fit_runs"], done.err.count("refused")) == (0, 2, 12), done.err
    assert_is_unharmed(project, before)
    assert set_aside(project, done.result["set_aside"]) == SAVED | {"stopped.pt", "new.csv"}


@needs_emulator
@slow
def test_a_trainer_that_resumes_and_keeps_one_checkpoint_leaves_its_folder_as_it_was(tmp_path):
    script = """
        import sys, torch
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

        steps = int(sys.argv[1])
        model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2))
        data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 64
        arguments = TrainingArguments("out", max_steps=steps, save_steps=4, save_total_limit=1, report_to=[])
        trainer = Trainer(model, arguments, train_dataset=data)
        trainer.train(resume_from_checkpoint=steps > 4)
        trainer.save_model()
    """
    write(tmp_path / "train.py", script)
    assert run([sys.executable, "train.py", 4], cwd=tmp_path).code == 0
    before = files_in(tmp_path)
    done = memleak("watch", *GPU, "--values", "none", "--json", "-", "train.py", 48, cwd=tmp_path)
    assert done.result["steps"] == 39 and files_in(tmp_path) == before, done.err
    assert "out/checkpoint-48/model.safetensors" in set_aside(tmp_path, done.result["set_aside"])
