"""Asking for the emulated GPU, from outside it: commands, settings, pytest, baselines and reports."""

import json
import re
import shutil
import sys

import pytest
import torch
from support import WORKLOADS, measured, memleak, needs_emulator, only_finding, run, write

from memleak import UsageError
from memleak.emulator.choice import chosen_emulation
from memleak.emulator.launch import Emulation
from memleak.model.cards import CARDS, parse_card
from memleak.settings import Settings
from memleak.system.native.cache import cache_folder

JOB = """
    import torch

    def healthy(device):
        return lambda: torch.ones(1000, device=device).sum()

    def reads_a_large_sum(device):
        return lambda: 1 if torch.ones(2**25, device=device).sum().item() else 0

    def crashes(device):
        import os
        os._exit(9)
"""


def one_line(done):
    assert (done.code, done.err.count("\n")) == (2, 1), done.err
    return done.err


def test_the_list_has_every_card():
    listed = [line.split()[0] for line in memleak("emulate", "--list").out.splitlines()[1:]]
    assert " ".join(listed) == (
        "t4 l4 l40s a10g a6000 a100-40gb a100-80gb h100 h100-96gb h200 b200 rtx3090 rtx4090 rtx5090"
    )
    assert all(card.source.startswith("https://") for card in CARDS.values())


def test_a_card_is_read_in_any_case_and_with_another_capacity():
    card = parse_card(" H100 : 40 gib")
    assert (card.name, card.capacity, card.multiprocessors) == ("h100", 40 * 2**30, 132)
    for text, cause in [("h100:40", "not a capacity"), ("h100:", "not a number"), ("h1000", "mean 'h100'")]:
        with pytest.raises(UsageError, match=cause):
            parse_card(text)


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ("emulate --gpu a100 true", "'a100-40gb' or 'a100-80gb'"),
        ("emulate true", "Name a card with --gpu"),
        ("emulate --gpu t4", "Name a COMMAND"),
        ("run --gpus 2 int8-backward", "needs --gpu CARD"),
        ("run --gpu t4 --gpus 65 int8-backward", "more than the 64"),
        ("run --gpu t4 --device sim int8-backward", "exclude each other"),
        ("doctor --gpu t4 --values some", "none of auto, all, none"),
    ],
)
def test_bad_usage_gets_one_line_with_the_cure(arguments, cure):
    assert cure in one_line(memleak(*arguments.split()))


def test_a_cpu_build_of_torch_gets_the_cure(tmp_path):
    write(tmp_path / "torch" / "version.py", "__version__, git_version, cuda = '2.13.0+cpu', '', None")
    (tmp_path / "torch" / "__init__.py").touch()
    assert "pip install" in one_line(memleak("doctor", "--gpu", "t4", env={"PYTHONPATH": str(tmp_path)}))


@needs_emulator
def test_no_compiler_and_no_cache_get_the_cure(tmp_path):
    environment = {"CXX": "no-such-compiler", "MEMLEAK_CACHE_DIR": str(tmp_path)}
    assert "Install g++" in one_line(memleak("emulate", "--gpu", "t4", "true", env=environment))
    environment = {"MEMLEAK_CACHE_DIR": str(write(tmp_path / "file", ""))}
    assert "MEMLEAK_CACHE_DIR" in one_line(memleak("emulate", "--gpu", "t4", "true", env=environment))


@pytest.mark.parametrize(
    ("configured", "flags", "expected"),
    [
        ({}, {}, None),
        ({"values": "all"}, {}, None),
        ({"gpu": "t4", "gpus": 2}, {"values": "none"}, Emulation("t4", 2, "none")),
        ({"gpu": "t4"}, {"gpu": "h100"}, Emulation("h100")),
        ({"gpu": "t4"}, {"gpu": "None"}, None),
        ({"gpu": "t4"}, {"device": "cpu"}, None),
    ],
)
def test_flags_win_over_the_configuration(configured, flags, expected):
    assert chosen_emulation(Settings().updated(**configured), flags) == expected


@needs_emulator
def test_any_command_runs_and_its_children_inherit_the_card(tmp_path):
    assert memleak("emulate", "--gpu", "t4", "true").code == 0
    folder = tmp_path / "a cache"  # the loader splits its list at spaces
    for built in cache_folder().glob("emulator-*"):
        shutil.copytree(
            built, folder / built.name, symlinks=True, ignore=shutil.ignore_patterns("triton", "ind*")
        )
    script = """
        import os, torch
        os.environ["CUDA_VISIBLE_DEVICES"] = "2,0"
        print(torch.cuda.device_count(), torch.cuda.mem_get_info()[1], torch.cuda.get_device_capability())
        print("some" if torch.ones(2**25, device="cuda").sum().item() else "none")
    """
    write(tmp_path / "job.py", script)
    command = ["--gpu", "T4:1GiB", "--gpus", 3, "sh", "-c", f"{sys.executable} job.py; exit 7"]
    environment = {"MEMLEAK_CACHE_DIR": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    done = memleak("emulate", *command, cwd=tmp_path, env=environment)
    assert (done.code, done.out.splitlines()[0]) == (7, f"2 {2**30} (7, 5)"), done.err
    assert "job.py:4 reads a value that was not computed" in done.err
    assert "Put python in front" in one_line(memleak("emulate", "--gpu", "t4", "job.py", cwd=tmp_path))


@needs_emulator
def test_python_ends_only_once_a_backward_thread_is_at_rest(tmp_path):
    """The real thread is late only now and then, so one with its name is kept busy for longer."""
    script = """
        import hashlib, os, pathlib, threading, torch

        names, is_named = [], threading.Event()
        weight = torch.ones(4, device="cuda", requires_grad=True)
        own_name = pathlib.Path("/proc/thread-self/comm")
        weight.register_hook(lambda _: names.append(own_name.read_text().strip()))
        weight.sum().backward()

        def finish_late():
            own_name.write_text(names[0])
            is_named.set()
            hashlib.pbkdf2_hmac("sha256", b"", b"", 200_000)
            os.write(1, b"at rest")

        threading.Thread(target=finish_late, daemon=True).start()
        is_named.wait()
    """
    done = memleak("emulate", "--gpu", "t4", sys.executable, write(tmp_path / "last.py", script))
    assert (done.code, done.out) == (0, "at rest"), done.err


@needs_emulator
@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("run --gpu t4 --limit peak_bytes=1KiB --json out.json job.py:healthy", 1),
        ("fit --gpu t4 --vary n=15..16 --json out.json job.py:sized", 0),
        ("emulate --gpu t4 PYTHON -m memleak run --limit peak_bytes=1KiB --json out.json job.py:healthy", 1),
    ],
)
def test_a_card_that_is_asked_for_wins_over_a_configured_cpu(tmp_path, command, code):
    write(tmp_path / "pyproject.toml", '[tool.memleak]\ndevice = "cpu"')
    job = """
        import torch

        def sized(n):
            return lambda: torch.empty(n * 1000, device="cuda")

        def healthy():
            return sized(1)
    """
    write(tmp_path / "job.py", job)
    done = memleak(*(sys.executable if word == "PYTHON" else word for word in command.split()), cwd=tmp_path)
    assert done.code == code, done.err
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["device"] == "cuda:0"


@needs_emulator
def test_an_unmodified_gpu_script_is_watched():
    def losses(text):
        return [float(loss) for loss in re.findall(r"^loss (.*)", text, re.MULTILINE)]

    script = WORKLOADS / "mixed_precision.py"
    on_cpu = losses(run([sys.executable, script, "cpu", "full"]).out)
    for precision, tolerance in [("mixed", 1e-3), ("full", 0)]:
        done = memleak("watch", "--gpu", "t4", "--json", "-", script, "gpu", precision)
        result, finding = done.result, only_finding(done.result)
        assert [result[name] for name in ("device", "emulated", "gpu", "values")] == [
            "cuda:0",
            True,
            "t4",
            "exact",
        ]
        assert (finding["per_step"], finding["sites"][0]["line"]) == (25 * 8, 30)
        assert "predictions" in finding["retainers"][0]
        assert len(on_cpu) == 64 and losses(done.err) == pytest.approx(on_cpu, rel=tolerance, abs=0)


@needs_emulator
def test_watch_tells_of_an_unknown_read_at_once(tmp_path):
    script = """
        import os, torch
        while torch.ones(2**25, device="cuda").sum().item(): pass
        os._exit(0)  # as if it had been stopped in an endless loop
    """
    write(tmp_path / "job.py", script)
    assert "job.py:2 reads a value" in memleak("watch", "--gpu", "t4", "job.py", cwd=tmp_path).err


@needs_emulator
def test_every_result_and_report_says_that_it_was_emulated(tmp_path):
    write(tmp_path / "job.py", JOB)
    reports = {"--junit": "r.xml", "--markdown": "r.md", "--html": "r.html"}
    targets = [f"job.py:{name}" for name in ("healthy", "reads_a_large_sum", "crashes")]
    options = [
        "--gpu",
        "l4:8GiB",
        "--steps",
        32,
        "--json",
        "-",
        *(x for pair in reports.items() for x in pair),
    ]
    done = memleak("run", *targets, *options, cwd=tmp_path)
    assert [(r["emulated"], r["gpu"], r["values"]) for r in done.results] == [
        (True, "l4", "exact"),
        (True, "l4", "unknown-read"),
        (True, "l4", None),
    ]
    assert "The card was an emulated l4 with 8 GiB." in done.results[0]["notes"]
    for text in (done.err, *((tmp_path / name).read_text() for name in reports.values())):
        assert "emulated l4" in text and "job.py:7" in text


@needs_emulator
@pytest.mark.parametrize(
    ("values", "function", "expected"),
    [("all", "reads_a_large_sum", "exact"), ("none", "healthy", "partial")],
)
def test_values_chooses_what_is_computed(tmp_path, values, function, expected):
    write(tmp_path / "job.py", JOB)
    options = ["--gpu", "t4", "--values", values, "--steps", 1, "--warmup", 0, "--json", "-"]
    assert memleak("run", f"job.py:{function}", *options, cwd=tmp_path).result["values"] == expected


@needs_emulator
@pytest.mark.slow
def test_a_gate_keeps_emulated_and_real_figures_apart_unless_asked(tmp_path):
    write(tmp_path / "job.py", JOB)
    write(
        tmp_path / "pyproject.toml", '[tool.memleak]\ngpu = "h100"\nsteps = 32\ntargets = ["job.py:healthy"]'
    )
    path = tmp_path / "memleak-baseline.json"
    assert memleak("gate", "--update", cwd=tmp_path).code == 0
    baseline = json.loads(path.read_text())
    ((kind, entry),) = baseline["workloads"]["job.py:healthy"].items()
    assert (baseline["schema"], kind, entry["emulated"], entry["gpu"]) == (
        4,
        "cuda (emulated h100)",
        True,
        "h100",
    )
    assert memleak("gate", cwd=tmp_path).code == 0

    del entry["emulated"], entry["gpu"]  # as a real card records it
    path.write_text(json.dumps({"schema": 1, "workloads": {"job.py:healthy": {"cuda": entry}}}))
    refused = memleak("gate", "--json", "-", cwd=tmp_path)
    assert refused.code == 3 and "on cuda, but not on cuda (emulated h100)" in refused.result["reason"]
    compared = memleak("gate", "--compare-emulated", "--json", "-", cwd=tmp_path)
    assert compared.code == 0 and "an emulated h100" in " ".join(compared.result["notes"])


@needs_emulator
@pytest.mark.slow
def test_ranks_get_a_card_each_and_train_as_under_gloo(tmp_path):
    script = """
        import os, torch
        import torch.distributed as dist
        on_gpu, rank = torch.cuda.is_available(), int(os.environ["RANK"])
        device = f"cuda:{rank}" if on_gpu else "cpu"
        bound = torch.device(device) if on_gpu else None  # which makes new groups by splitting
        dist.init_process_group("nccl" if on_gpu else "gloo", device_id=bound)
        torch.manual_seed(rank)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(40):
            loss = model(torch.randn(4, 8).to(device)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        both = torch.empty(2, device=device)
        dist.all_gather(list(both.split(1)), loss.detach()[None], group=dist.new_group([0, 1]))
        if rank == 0:
            open("losses", "a").write(f"{both.tolist()};")
        dist.destroy_process_group()
    """
    write(tmp_path / "train.py", script)
    done = memleak("watch", "--gpu", "h100", "--ranks", 2, "--json", "-", "train.py", cwd=tmp_path)
    assert [(r["device"], r["verdict"], r["values"]) for r in done.results] == [
        ("cuda:0", "pass", "exact"),
        ("cuda:1", "pass", "exact"),
    ], done.err
    memleak("watch", "--ranks", 2, "train.py", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    emulated, on_cpu = (tmp_path / "losses").read_text().split(";")[:2]
    assert emulated == on_cpu


@needs_emulator
@pytest.mark.slow
def test_run_gives_each_rank_a_card_unless_told_otherwise(tmp_path):
    write(tmp_path / "job.py", JOB)
    command = ["run", "job.py:healthy", "--gpu", "t4", "--ranks", 2, "--steps", 32, "--json", "-"]
    assert [result["device"] for result in memleak(*command, cwd=tmp_path).results] == ["cuda:0", "cuda:1"]
    done = memleak(*command, "--gpus", 1, cwd=tmp_path)
    assert done.code == 2 and "Try --gpus 2" in done.err


@needs_emulator
def test_pytest_starts_a_card_only_on_request_and_before_a_conftest_imports_torch(tmp_path):
    write(tmp_path / "pyproject.toml", '[tool.memleak]\ngpu = "a10g"')
    write(tmp_path / "conftest.py", "import torch")
    tests = """
        import pytest, torch

        @pytest.mark.memleak_peak("1 MiB")
        def test_small():
            assert torch.ones(100).cuda().sum() == 100

        def test_unmarked():
            print("sees the emulator:", "MEMLEAK_EMULATOR_CHOICE" in __import__("os").environ)
    """
    write(tmp_path / "test_it.py", tests)
    plain = run([sys.executable, "-m", "pytest", "-s"], cwd=tmp_path).out
    assert "1 passed, 1 skipped" in plain and "sees the emulator: False" in plain
    assert "1 measured test(s) did not run" in plain and "--memleak-gpu a10g" in plain
    options = [
        "--memleak-gpu=a10g",
        "--memleak-json",
        "r.json",
        "--memleak-baseline",
        "b.json",
        "--memleak-update",
        "--junitxml=j.xml",
    ]
    done = run([sys.executable, "-m", "pytest", *options], cwd=tmp_path)
    assert done.code == 0 and "emulated a10g" in done.out, done.out
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert (result["device"], result["gpu"], result["values"]) == ("cuda:0", "a10g", "exact")
    assert "cuda (emulated a10g)" in (tmp_path / "b.json").read_text()
    assert '::memleak_gpu" value="a10g"' in (tmp_path / "j.xml").read_text()


def test_the_api_refuses_to_go_without_the_configured_card(tmp_path, monkeypatch):
    import memleak as api

    write(tmp_path / "pyproject.toml", '[tool.memleak]\ngpu = "a10g"')
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="memleak emulate --gpu a10g"):
        api.check(lambda: torch.ones(1))
    assert api.check(lambda: torch.ones(1), device="cpu", steps=32).emulated is False


@pytest.mark.slow
def test_the_card_is_full_when_the_warning_said(tmp_path):
    script = """
        import torch, memleak

        kept = []
        while True:
            torch.empty(2**30, dtype=torch.uint8, device="cuda")
            kept.append(torch.empty(2**25, dtype=torch.uint8, device="cuda"))
            memleak.step()
    """
    write(tmp_path / "job.py", script)
    early, whole = (
        measured("watch", "--gpu", "t4:4GiB", *steps, "job.py", cwd=tmp_path).result
        for steps in (["--steps", 32], [])
    )
    assert 32 + early["findings"][0]["steps_until_full"] == pytest.approx(whole["steps"], abs=3)
