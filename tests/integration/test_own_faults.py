"""A fault of memleak's ends the measuring, and never the script."""

import json
import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest
from support import MEMLEAK, WORKLOADS, files_in, measured, memleak, needs_emulator, only_finding, run, write

SCRIPT = """
    import pathlib, sys, time
    import memleak, torch

    kept = []
    for step in range(1200):
        kept.append(torch.full((100,), step))
        memleak.step()
        if step == 600:
            print("half", flush=True)
            exec(sys.argv[1])
    torch.save(sum(kept), "model.pt")
    time.sleep(0.5)
    print("done")
"""
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    assert run([sys.executable, write(folder / "train.py", SCRIPT), ""], cwd=folder).out == "half\ndone\n"
    return files_in(folder)["model.pt"][0]


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "train.py", SCRIPT)
    return tmp_path


def stage(name, call, verdict, *, is_quick=False):
    return pytest.param(
        f"memleak.{name}", call, verdict, id=name.rpartition(".")[2], marks=[] if is_quick else [slow]
    )


@pytest.mark.parametrize(
    ("function", "call", "verdict"),
    [
        stage("supervisor.supervisor.describe_environment", 1, "error"),
        stage("capture.folder.Folder.lock", 1, "error"),
        stage("supervisor.tree.Tree.poll", 1, "inconclusive"),
        stage("supervisor.outside.OutsideSampler.sample", 3, "inconclusive"),
        stage("analysis.review.Reviewer.instruct", 14, "fail", is_quick=True),
        stage("supervisor.tree.answer", 2, "inconclusive"),
        stage("cli.supervising.warn_of_leak", 1, "fail"),
        stage("capture.folder.Folder.last_stack", 1, "error"),
        stage("capture.folder.Folder.write_ending", 1, "fail"),
        stage("supervisor.judging.outcome_of", 1, "error"),
        stage("analysis.ranks.merge", 1, None),
        stage("render.terminal.show", 1, "fail"),
        stage("render.write_reports", 1, None),
    ],
)
def test_a_fault_at_any_stage_of_the_supervisor_leaves_the_script_alone(
    project, bare, function, call, verdict
):
    faulty = [sys.executable, WORKLOADS / "faulty_memleak.py", function, call]
    done = run([*faulty, "watch", "--json", "out.json", "train.py", ""], cwd=project)
    assert (done.out, (project / "model.pt").read_bytes()) == ("half\ndone\n", bare)
    assert done.code in (1, 3) and done.err.count("Measuring stops here") <= 1
    assert "injected" in done.err or function.endswith("write_ending")  # which no report needs
    if verdict:
        assert json.loads((project / "out.json").read_text())["results"][0]["verdict"] == verdict


@slow
def test_a_fault_inside_the_script_s_process_is_said_once_and_outlasts_the_timeout(project, bare):
    fault = "memleak.agent.probes.sampler.Sampler.sample_tensors = None; memleak.step(); time.sleep(12)"
    done = memleak("watch", "--timeout", 10, "--json", "out.json", "train.py", fault, cwd=project)
    assert (done.code, done.out, (project / "model.pt").read_bytes()) == (1, "half\ndone\n", bare)
    (result,) = json.loads((project / "out.json").read_text())["results"]
    assert only_finding(result)["per_step"] == 800 and done.err.count("Measuring stops here") == 1
    assert any("rest of the run was not measured" in note for note in result["notes"])


@pytest.mark.parametrize("victim", ["supervisor", pytest.param("fork server", marks=slow)])
def test_a_script_outlives_memleak(project, bare, victim):
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [*MEMLEAK, "watch", "train.py", "input()"], cwd=project, text=True, **streams
    ) as job:
        assert job.stdout.readline() == "half\n"
        (job if victim == "supervisor" else psutil.Process(job.pid).children()[0]).kill()
        out, err = job.communicate("\n", timeout=60)
    assert (out, (project / "model.pt").read_bytes()) == ("done\n", bare)
    assert (err.count("Measuring stops here"), "FAIL" in err) == (
        (1, False) if victim == "supervisor" else (0, True)
    )


@slow
def test_a_signal_to_the_group_still_reaches_a_script_whose_supervisor_was_killed(project):
    command, streams = [*MEMLEAK, "watch", "train.py", "time.sleep(600)"], {"stdout": -1, "stderr": -1}
    with subprocess.Popen(command, cwd=project, start_new_session=True, text=True, **streams) as job:
        job.stdout.readline()
        job.kill()
        job.wait()
        os.killpg(job.pid, signal.SIGINT)
        assert "KeyboardInterrupt" in job.communicate(timeout=60)[1]


@slow
@pytest.mark.parametrize(("limit", "code"), [(2 << 20, 1), (100_000, 3), (10_000, 3)])
def test_a_limit_on_the_size_of_files_never_ends_the_script(project, bare, limit, code):
    def set_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    command = [*MEMLEAK, "watch", "train.py", ""]
    done = subprocess.run(command, cwd=project, preexec_fn=set_limit, capture_output=True, text=True)
    assert (done.returncode, (project / "model.pt").read_bytes()) == (
        code,
        bare,
    ) and "Traceback" not in done.stderr


@slow
def test_a_temporary_folder_that_fills_up_does_not_cost_the_report(project):
    (project / "small").mkdir()
    mount = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=4m none small && "$@"',
        "sh",
    ]
    if run([*mount, "true"], cwd=project).code:
        pytest.skip("cannot mount a small file system")
    fill = "import os; os.system('cat /dev/zero > small/hog')"
    command = [*mount, *MEMLEAK, "watch", "--json", "out.json", "train.py", fill]
    done = run(command, cwd=project, env={"TMPDIR": str(project / "small")})
    assert (
        done.code == 1 and only_finding(json.loads((project / "out.json").read_text())["results"][0])["sites"]
    )


@needs_emulator
@slow
def test_a_script_that_raises_in_set_up_is_reported_on_its_card(tmp_path):
    script = write(
        tmp_path / "early.py", "import torch\nheld = torch.empty(2**30, device='cuda')\nraise ValueError"
    )
    result = memleak("watch", "--gpu", "t4", "--json", "-", script, cwd=tmp_path).result
    assert (result["device"], result["metrics"]["setup_peak_bytes"]) == ("cuda:0", 4 * 2**30)


def test_a_script_that_ends_in_warm_up_is_told_how_many_steps_it_took(tmp_path):
    script = write(tmp_path / "short.py", "import memleak, torch\nfor _ in range(3):\n    memleak.step()")
    assert measured("watch", script).result["reason"].startswith("The run ended after 3 steps")
