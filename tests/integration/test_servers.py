"""Jobs that have no optimizer and no end."""

import os
import signal
import subprocess
import sys
import time
import uuid

import pytest
import torch
from serving import Server
from support import MEMLEAK, measured, memleak, only_finding, survivors, write

WATCH = [*MEMLEAK, "watch", "--json", "-"]
slow = pytest.mark.slow


def assert_is_the_list(result):
    finding = only_finding(result)
    assert (result["counted"], finding["per_step"]) == ("requests", 16 * 64 * 4)
    assert finding["retainers"][0].startswith("ANSWERS (list")


def served_until_terminated(launcher, *words, requests=200):
    with Server(launcher, *words) as server:
        assert server.request(requests) == requests
        server.request(50, "/up")
        server.process.send_signal(signal.SIGTERM)
        return server.outcome()


@pytest.mark.parametrize(
    "words",
    [
        ["fastapi"],
        pytest.param(["threads", "functions"], marks=slow),
        pytest.param(["aiohttp"], marks=slow),
        pytest.param(["gunicorn"], marks=slow),
    ],
    ids="-".join,
)
def test_a_leak_is_given_per_request(words):
    done = served_until_terminated(WATCH, *words, "leak")
    assert_is_the_list(done.result)
    assert done.result["steps"] == 195


@slow
@pytest.mark.parametrize(("launcher", "framework"), [([], "fastapi"), ([sys.executable], "threads")])
def test_a_healthy_server_passes_when_it_is_terminated(launcher, framework):
    done = served_until_terminated([*WATCH, *launcher], framework, "clean", requests=600)
    assert (done.code, done.result["verdict"], done.result["steps"]) == (0, "pass", 595), done.result[
        "reason"
    ]


@slow
@pytest.mark.parametrize("framework", ["threads", "fastapi"])
def test_steps_report_and_then_stop_a_server_without_failing_a_request(framework):
    with Server([*WATCH, "--steps", 40], framework, "leak") as server:
        with server.under_load() as answered:
            done = server.outcome()
        assert_is_the_list(done.result)
        assert done.result["steps"] == 40 and "Traceback" not in done.err
        assert all(answered[:46]) and answered == sorted(answered, reverse=True)


@slow
def test_an_idle_stretch_is_no_evidence_of_health():
    with Server([*WATCH, "--max-time", 25], "threads", "clean") as server:
        server.request(16)
        done = server.outcome()
    assert done.result["verdict"] == "inconclusive" and "at least 32" in done.result["reason"]


STEP = """
    import threading, time, torch
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    kept = []

    def step():
        output = model(torch.ones(64, 8))
        output.mean().backward()
        optimizer.step()
        return output.detach()
"""


def test_a_thread_is_judged_after_the_main_one_has_ended(tmp_path):
    text = """
    def work():
        for _ in range(400):
            kept.append(step())

    for _ in range(100):
        step()
    threading.Timer(0.2, work).start()
    """
    result = measured("watch", write(tmp_path / "job.py", STEP + text)).result
    assert result["steps"] == 495 and only_finding(result)["retainers"][0].startswith("kept (list")


@slow
def test_steps_stop_a_loop_that_catches_everything(tmp_path):
    text = """
    while True:
        try:
            step()
        except:
            pass
    """
    done = measured("watch", "--steps", 50, write(tmp_path / "job.py", STEP + text))
    assert (done.code, done.result["steps"]) == (0, 50)


@slow
def test_max_time_lets_a_save_finish_and_the_jobs_own_cleanup_run(tmp_path):
    text = """
    import sys
    try:
        for _ in range(100):
            step()
        with open("weights.bin", "wb", buffering=0) as file:
            while time.time() < float(sys.argv[1]):
                file.seek(0)
                file.write(bytes(2**20))
                time.sleep(0.02)
        print("saved", flush=True)
        time.sleep(600)
    finally:
        print("cleaned up")
    """
    job = write(tmp_path / "job.py", STEP + text)
    done = memleak("watch", "--max-time", 15, job, time.time() + 23, cwd=tmp_path)
    assert (done.code, done.out) == (0, "saved\ncleaned up\n"), done.err


@slow
def test_a_worker_that_generates_is_judged_per_call_and_not_per_token(tmp_path):
    job = """
    import torch

    class Decoder(torch.nn.Linear):
        def generate(self):
            return [self(torch.ones(64)) for _ in range(20)]

    model, sessions = Decoder(64, 64).requires_grad_(False), {}
    for job in range(60):
        sessions[job] = model.generate()
    """
    result = measured("watch", write(tmp_path / "job.py", job)).result
    assert (result["counted"], only_finding(result)["per_step"]) == ("calls of generate()", 20 * 256)


@slow
def test_a_worker_with_nothing_to_count_is_judged_by_time_and_has_a_history(tmp_path):
    job = """
    import time, torch
    results = []
    while True:
        results.append(torch.ones(2**16))
        time.sleep(0.1)
    """
    done = measured("watch", "--steps", 20, "--html", tmp_path / "out.html", write(tmp_path / "job.py", job))
    finding = only_finding(done.result)
    assert done.result["counted"] == "seconds" and finding["retainers"][0].startswith("results (list")
    assert finding["per_step"] == pytest.approx(10 * 2**18, rel=0.25)
    resident, tensors = done.result["history"]["tracks"]
    assert (resident["name"], tensors["name"]) == ("resident", "tensor")
    assert tensors["values"] == sorted(tensors["values"]) and tensors["values"][-1] > 150 * 2**18
    assert "Resident memory over time" in (tmp_path / "out.html").read_text()


@slow
def test_the_history_has_the_marks(tmp_path):
    text = """
    loader = torch.utils.data.DataLoader(range(40))
    for epoch in range(3):
        for _ in loader:
            step()
            time.sleep(0.05)
        with torch.no_grad():
            for _ in range(30):
                model(torch.ones(8))
                time.sleep(0.05)
        torch.save(model.state_dict(), "model.pt")
        time.sleep(1.5)
    """
    result = measured("watch", write(tmp_path / "job.py", STEP + text), cwd=tmp_path).result
    marks = [one["kind"] for one in result["history"]["marks"]]
    assert marks == ["evaluation", "save", "epoch"] * 2 + ["evaluation", "save"]


@slow
def test_no_signal_comes_between_the_start_of_a_save_and_its_first_write(tmp_path):
    text = """
    class Slow:
        def __reduce__(self):
            time.sleep(6)
            return str, ("whole",)

    for _ in range(50):
        step()
    torch.save(Slow(), "last.pt")
    time.sleep(600)
    """
    done = measured(
        "watch", "--steps", 45, sys.executable, write(tmp_path / "job.py", STEP + text), cwd=tmp_path
    )
    assert done.code == 0 and torch.load(tmp_path / "last.pt", weights_only=False) == "whole"


@slow
def test_a_job_whose_shell_is_terminated_has_time_to_save(tmp_path):
    text = """
    import signal, sys

    def save(*_):
        time.sleep(8)
        print("saved", flush=True)
        sys.exit()

    signal.signal(signal.SIGTERM, save)
    for number in range(10**9):
        step()
        if number == 100:
            print("training", flush=True)
    """
    shell = f"{sys.executable} {write(tmp_path / 'job.py', STEP + text)}; echo next"
    command, pipe = [*MEMLEAK, "watch", "sh", "-c", shell], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, text=True, start_new_session=True) as job:
        assert job.stdout.readline() == "training\n"
        os.killpg(job.pid, signal.SIGTERM)
        assert job.communicate(timeout=200)[0] == "saved\n"


@slow
def test_a_shell_that_goes_on_to_its_next_program_is_stopped_too(tmp_path):
    text = """
    try:
        while True:
            step()
    except KeyboardInterrupt:
        pass
    """
    marker, python = uuid.uuid4().hex, f"{sys.executable} {write(tmp_path / 'job.py', STEP + text)}"
    done = measured(
        "watch", "--steps", 40, "bash", "-c", f"{python}; {python}; true", env={"MEMLEAK_TEST_MARKER": marker}
    )
    assert done.result["steps"] == 40 and not survivors(marker)


@slow
def test_calls_that_fail_are_counted_too(tmp_path):
    job = """
    import contextlib, torch

    class Decoder(torch.nn.Linear):
        def generate(self, number):
            output = self(torch.ones(64))
            if number > 50:
                kept.append(output)
                raise ValueError(number)

    model, kept = Decoder(64, 64).requires_grad_(False), []
    for number in range(300):
        with contextlib.suppress(ValueError):
            model.generate(number)
    """
    result = measured("watch", write(tmp_path / "job.py", job)).result
    assert only_finding(result)["retainers"][0].startswith("kept (list")


@slow
def test_forward_calls_that_were_only_a_warm_up_are_no_pass(tmp_path):
    job = """
    import time, torch
    model, kept = torch.nn.Linear(8, 8).requires_grad_(False), []
    for _ in range(100):
        model(torch.ones(8))
    for _ in range(200):
        kept.append(torch.ones(1024))
        time.sleep(0.1)
    """
    result = measured("watch", write(tmp_path / "job.py", job)).result
    assert result["verdict"] == "inconclusive" and "which was not judged" in result["reason"]
