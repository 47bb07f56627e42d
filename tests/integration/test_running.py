"""`memleak holders` and `memleak attach` on a job that is already running."""

import contextlib
import os
import pty
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from serving import Server
from support import MEMLEAK, WORKLOADS, memleak, only_finding, python, run, write

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def ptrace():
    """Skip where this user may not attach to a process that is no child of the debugger."""
    with subprocess.Popen(["sleep", "60"]) as sleeper:
        said = run(["gdb", "-batch", "-nx", "-p", sleeper.pid]).err if shutil.which("gdb") else None
        sleeper.kill()
    if said is None or "ptrace:" in said:
        pytest.skip("needs gdb, and leave to use ptrace")


@contextlib.contextmanager
def started(*arguments, **options):
    """Yield a Python process, once it has printed its first line."""
    pipe, command = subprocess.PIPE, [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, **options) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            yield process
        finally:
            process.kill()


def assert_both_name_the_list(server, pid, **options):
    assert server.request(100) == 100
    listed = memleak("holders", "--json", "-", pid, **options)
    assert listed.code == 0, listed.err
    assert listed.result["holders"][0] == {"path": "ANSWERS (list, 100 items) -> Tensor", "bytes": 100 * 4096}
    with server.under_load() as answered:
        done = memleak("attach", "--steps", 100, "--json", "-", pid, **options)
    finding = only_finding(done.result)
    assert (done.code, finding["per_step"]) == (1, 4096) and finding["retainers"][0].startswith(
        "ANSWERS (list"
    )
    assert all(answered) and server.answers()


def test_both_name_the_list_in_a_server_that_plain_python_started(ptrace):
    with Server([sys.executable], "fastapi", "leak") as server:
        assert_both_name_the_list(server, server.process.pid)
        server.process.terminate()
        assert server.outcome().err == ""


@slow
def test_a_watched_job_needs_no_debugger():
    with Server([*MEMLEAK, "watch"], "threads", "leak") as server:
        assert_both_name_the_list(server, server.process.pid, env={"PATH": ""})


def attach_many_times(tmp_path, count):
    script = WORKLOADS / "undisturbed.py"
    with started(script, tmp_path / "stop") as job:
        for turn in range(count):
            words = (
                ["holders"]
                if turn % 4 == 3
                else ["attach", "--steps", 40, *["--breakdown"] * (turn % 4 == 2)]
            )
            done = memleak(*words, "--json", "-", job.pid)
            assert done.result["verdict"] in ("pass", "inconclusive"), done.err
            assert done.result["steps"] == (0 if turn % 4 == 3 else 40)
        assert memleak("attach", "--steps", 40, job.pid).code in (0, 3)
        (tmp_path / "stop").touch()
        out, err = job.communicate(timeout=60)
    assert (job.returncode, err) == (0, "") and out.endswith(" unchanged\n"), out
    assert run([sys.executable, script, out.split()[0]], timeout=3000).out == f"training\n{out}"


@slow
def test_the_losses_of_a_busy_job_are_those_of_an_undisturbed_run(ptrace, tmp_path):
    attach_many_times(tmp_path, int(os.environ.get("MEMLEAK_TEST_ATTACHES", "8")))


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_the_live_view_shows_memory_and_the_job_outlives_memleak(ptrace, tmp_path, number):
    with started(WORKLOADS / "undisturbed.py", tmp_path / "stop") as job:
        threads, (screen, terminal) = psutil.Process(job.pid).num_threads(), pty.openpty()
        command = [*MEMLEAK, "attach", "--json", "-", str(job.pid)]
        environment = os.environ | {"TERM": "xterm", "COLUMNS": "250", "TMPDIR": str(tmp_path)}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as attach:
            os.close(terminal)
            shown = b""
            while shown.count(b"tensors on cpu") < 5:
                shown += os.read(screen, 4096)
            attach.send_signal(number)
            with contextlib.suppress(OSError):  # until the terminal closes
                while os.read(screen, 4096):
                    pass
            assert (b"Counted optimizer steps" in attach.communicate()[0]) == (number == signal.SIGINT)
        os.close(screen)
        for _ in range(100):
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(0.1 * (psutil.Process(job.pid).num_threads() > threads))
        (tmp_path / "stop").touch()
        out, err = job.communicate(timeout=60)
    assert (job.returncode, err) == (0, "") and out.endswith(" unchanged\n"), out


WAITS = "import sys, time, torch; {}; print(flush=True); time.sleep(600)"


@slow
def test_a_process_that_cannot_import_memleak_is_left_alone_and_told_what_to_do(ptrace):
    with started("-c", WAITS.format("sys.modules['memleak'] = None")) as job:
        done = memleak("holders", job.pid)
        assert done.code == 2 and "cannot import memleak" in done.err and "-m pip install memleak" in done.err
        assert job.poll() is None


@slow
def test_what_stands_in_the_way_is_named(tmp_path):
    refusing = write(
        tmp_path / "gdb",
        """
        #!/bin/sh
        while read -r line; do
            case $line in attach*) echo 'ptrace: Operation not permitted.';; echo*) echo '<<end>>';; esac
        done
        """,
    )
    refusing.chmod(0o755)
    with started("-c", WAITS.format("pass")) as job:
        if not hasattr(sys, "remote_exec"):
            assert "needs gdb" in memleak("holders", job.pid, env={"PATH": ""}).err
            done = memleak("holders", job.pid, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
            assert done.code == 2 and "ptrace_scope" in done.err and "memleak watch" in done.err
        job.send_signal(signal.SIGSTOP)
        assert f"kill -CONT {job.pid}" in memleak("attach", job.pid).err


@pytest.mark.parametrize("command", ["holders", "attach"])
def test_a_pid_without_torch_is_bad_usage(command):
    with subprocess.Popen(["sleep", "60"]) as sleeper:
        done = memleak(command, sleeper.pid)
        sleeper.kill()
    assert done.code == 2 and "(sleep) has not imported torch" in done.err
    assert f"There is no process {sleeper.pid}" in memleak(command, sleeper.pid).err


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start another user's process")
def test_another_users_process_is_refused():
    with subprocess.Popen(["sleep", "60"], user=65534) as sleeper:
        done = memleak("holders", sleeper.pid)
        sleeper.kill()
    assert done.code == 2 and "Run memleak as that user" in done.err


def test_a_search_of_the_heap_does_not_break_a_thread_that_fills_a_tuple():
    code = """
    import json, threading
    from memleak.agent.probes.collector import unfrozen_objects

    def slowly():
        yield 1
        searcher = threading.Thread(target=lambda: found.append(unfrozen_objects()))
        searcher.start()
        searcher.join()
        yield 2

    found, marker = [], []
    filled = tuple(slowly())
    print(json.dumps([filled, [sum(one is wanted for one in found[0]) for wanted in (marker, found[0])]]))
    """
    assert python(code) == [[1, 2], [1, 0]]


@slow
def test_no_finalizer_runs_on_a_thread_of_memleaks(ptrace):
    code = """
import gc, sys, threading, torch

class Cycle:
    def __del__(self):
        print(threading.current_thread() is threading.main_thread())

gc.collect()
cycle = Cycle()
cycle.itself, cycle.tensor = cycle, torch.ones(1000)
del cycle
print(flush=True)
input()
gc.collect()
"""
    with started("-c", code, stdin=subprocess.PIPE) as job:
        (holder,) = memleak("holders", "--json", "-", job.pid).result["holders"]
        assert holder["bytes"] == 4000 and "garbage" in holder["path"]
        assert job.communicate("\n") == ("True\n", "")


def test_a_child_that_is_forked_during_a_search_has_its_collector_and_its_threads_turns():
    code = """
    import gc, json, os, sys
    from memleak.system.garbage import collector_paused
    from memleak.system.threads import others_held

    with others_held(), collector_paused():
        if not os.fork():
            print(json.dumps([gc.isenabled(), sys.getswitchinterval()]), flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(code) == [True, 0.005]


def test_a_gradient_is_not_read_while_another_thread_frees_it():
    """torch lets go of the GIL in `grad = None`, while the parameter still points to what it frees."""
    code = """
    import sys, threading, torch
    from memleak.agent.probes.tensors import storages_of, tensor_links

    weights, is_over = [torch.ones(2**20, requires_grad=True) for _ in range(4)], threading.Event()

    def search():
        while not is_over.is_set():
            for weight in weights:
                [storages_of(target) for _, target in tensor_links(weight)]

    sys.setswitchinterval(1e-4)
    (thread := threading.Thread(target=search)).start()
    for _ in range(200):
        for weight in weights:
            weight.grad = torch.ones(2**20)  # large, so that freeing it takes long enough
            weight.grad = None
    is_over.set()
    thread.join()
    print("true")
    """
    assert python(code)
