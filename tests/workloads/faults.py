"""Workloads that end badly, or behave badly."""

import ctypes
import itertools
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time

import torch

import memleak


def _at_step_20(action):
    for step in itertools.count(-4):
        if step == 20:
            action()
        yield


def _raise():
    print("the last words")
    raise ValueError("bad [batch]")


@memleak.scenario
def raises():
    yield from _at_step_20(_raise)


@memleak.scenario
def raises_in_set_up():
    raise KeyError("no such layer")


@memleak.scenario
def exits_with_zero():
    yield from _at_step_20(lambda: sys.exit(0))


@memleak.scenario
def exits_the_process():
    yield from _at_step_20(lambda: os._exit(0))


@memleak.scenario
def segfaults():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    yield from _at_step_20(lambda: ctypes.string_at(0))


@memleak.scenario
def is_killed():
    yield from _at_step_20(lambda: os.kill(os.getpid(), signal.SIGKILL))


def hangs():
    yield from _at_step_20(lambda: time.sleep(600))


@memleak.scenario
def ends_after_one_step():
    yield


@memleak.scenario(steps=100)
def ends_before_its_steps():
    yield from range(60)


@memleak.scenario
def forks_and_the_child_runs_on():
    if child := os.fork():
        os.waitpid(child, 0)
    yield from itertools.count()


@memleak.scenario
def leaves_things_running():
    threading.Thread(target=time.sleep, args=(600,)).start()
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    subprocess.run("sleep 600 &", shell=True, start_new_session=True)
    tempfile.mkdtemp()
    yield from itertools.count()


@memleak.scenario
def floods_its_output():
    while True:
        print("x" * 500_000)
        os.write(2, b"\xff" * 100_000)
        yield


@memleak.scenario
def leaks_very_fast():
    kept = []
    while True:
        kept.append(torch.empty(2**28, dtype=torch.uint8))  # never touched, so it costs the machine nothing
        yield


@memleak.scenario
def runs_out_of_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    while True:
        os.open(os.devnull, os.O_RDONLY)
        yield


@memleak.scenario(steps=32)
def crashes_during_the_diagnosis():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    kept = []

    def step():
        kept.append(bytes(10_000))
        if len(kept) > 38:
            os.abort()

    return step


@memleak.scenario
def is_healthy():
    return lambda: torch.zeros(10).sum()


def announces_itself_and_idles():
    subprocess.Popen(["sleep", "600"])
    for step in itertools.count():
        if step == 10:
            open(os.environ["STARTED"], "w").close()
        time.sleep(0.05)
        yield
