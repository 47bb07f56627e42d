"""Targets, options, configuration and exit codes of `memleak run`."""

import os
import pty
import subprocess
import sys

import pytest
import torch
from support import MEMLEAK, measured, memleak, only_finding, run, write

from memleak.model.results import Result, exit_code
from memleak.model.units import parse_size
from memleak.settings import Tolerance, load_settings
from memleak.system.errors import UsageError

MARKED = """
    import memleak, torch
    from helper import SIZE

    @memleak.scenario(steps=32)
    def clean(device):
        return lambda: torch.zeros(SIZE, device=device)

    @memleak.scenario(steps=32, expect=["limit:error"], limits={"error": 0.5})
    def inaccurate():
        for step in range(100):
            memleak.record("error", 9 if step < 5 else 0.75 if step == 20 else 0.1)
            yield

    def unmarked():
        return 42

    def needs_more(batch):
        yield
"""


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "suite" / "helper.py", "SIZE = 100\n")
    write(tmp_path / "suite" / "work.py", MARKED)
    write(tmp_path / "suite" / "script.py", "raise SystemExit('a plain script must not be imported')\n")
    return tmp_path


def test_a_file_a_folder_and_a_module_mean_their_marked_functions(project):
    done = measured(
        "run", "suite/work.py", project / "suite", "suite.work", cwd=project, env={"PYTHONPATH": "suite"}
    )
    assert done.code == 0
    assert [(r["name"].rpartition(":")[2], r["verdict"]) for r in done.results] == [
        ("clean", "pass"),
        ("inaccurate", "fail"),
    ] * 3
    finding = only_finding(done.results[1])
    assert (finding["kind"], finding["metric"], finding["value"], finding["limit"]) == (
        "limit",
        "error",
        0.75,
        0.5,
    )


def test_naming_the_function_ignores_only_its_expectation(project):
    done = measured("run", "suite/work.py:inaccurate", cwd=project)
    assert (done.code, done.result["expected"], done.result["steps"]) == (1, [], 32)


def test_an_expected_finding_that_does_not_appear_exits_1(project):
    done = measured("run", "suite/work.py", "--limit", "error=1", cwd=project)
    assert (done.code, done.results[1]["verdict"], done.results[1]["ok"]) == (1, "pass", False)


def test_a_peak_limit_names_the_line(project):
    done = measured("run", "suite/work.py:clean", "--limit", "peak_bytes=399", cwd=project)
    finding = only_finding(done.result)
    assert (finding["value"], finding["sites"][0]["line"], finding["sites"][0]["bytes"]) == (400, 6, 400)


def test_nan_fails_and_the_json_stays_strict(tmp_path):
    write(
        tmp_path / "w.py",
        """
        import memleak
        def f():
            for step in range(99):
                memleak.record("loss", float("nan") if step == 9 else 1)
                yield
    """,
    )
    done = measured("run", "w.py:f", cwd=tmp_path)
    assert only_finding(done.result)["metric"] == "loss"
    assert "NaN" not in done.out.replace("is NaN.", "")


@pytest.mark.slow
def test_runs_are_seeded_and_threads_are_fixed(tmp_path):
    write(
        tmp_path / "w.py",
        """
        import memleak, numpy, random, torch
        def f():
            value = random.random() + numpy.random.rand() + torch.rand(()).item() + hash("text") % 1000
            threads = torch.get_num_threads()
            return lambda: (memleak.record("value", value), memleak.record("threads", threads))
    """,
    )
    first, again, other = (
        measured("run", "w.py:f", *flags, cwd=tmp_path).result
        for flags in ([], [], ["--seed", 1, "--threads", 2])
    )
    assert first["metrics"] == again["metrics"] and first["metrics"]["value"] != other["metrics"]["value"]
    assert (first["metrics"]["threads"], other["metrics"]["threads"], other["threads"]) == (1, 2, 2)


def test_a_missing_library_skips_with_the_install_command(tmp_path):
    write(tmp_path / "w.py", "import memleak\n@memleak.scenario(requires=['click<1'])\ndef f():\n    yield\n")
    done = measured("run", "w.py", cwd=tmp_path)
    assert (done.code, done.result["verdict"]) == (3, "skipped")
    assert "pip install 'click<1'" in done.result["reason"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "lora-transposed-liner"], "Did you mean 'lora-transposed-linear'?"),
        (["run", "lora-transposed-linear:fixd"], "Did you mean 'fixed'?"),
        (["run", "suite/wrok.py"], "Did you mean 'suite/work.py'?"),
        (["run", "suite/helper.py"], "no function marked"),
        (["run", "suite/work.py", "--device", "cdua"], "Did you mean 'cuda'?"),
        (["run", "suite/work.py", "--limit", "peek_bytes=1"], "Did you mean 'peak_bytes'?"),
        (["run", "suite/work.py", "--limit", "peak_bytes=1 MiBs"], "Unknown unit 'MiBs'"),
        (["run", "suite/work.py", "--limit", "peak_bytes"], "NAME=VALUE"),
        (["run", "suite/work.py", "--tolerate", "pyhton=1"], "Did you mean 'python'?"),
        (["run", "suite/work.py", "--steps", "0"], "Bad steps"),
        (["run", "suite/work.py", "--step", "1"], "--steps"),
        (["run", "suite/work.py", "--json", "-", "--junit", "-"], "both go to"),
        (["run"], "Name a TARGET"),
        (["rnu"], "Did you mean 'run'?"),
        pytest.param(
            ["run", "suite/work.py:clean", "--device", "cuda"],
            "Cannot use cuda",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_bad_usage_exits_2_with_one_line(project, arguments, message):
    done = memleak(*arguments, cwd=project)
    assert (done.code, done.out, done.err.count("\n")) == (2, "", 1)
    assert message in done.err


def test_a_file_without_marks_lists_what_it_could_mean(tmp_path):
    write(tmp_path / "w.py", "def train():\n    yield\ndef evaluate():\n    yield\n")
    assert "w.py:train, w.py:evaluate" in memleak("run", "w.py", cwd=tmp_path).err


def test_a_function_that_is_no_workload_exits_2(project):
    done = measured("run", "suite/work.py:unmarked", "suite/work.py:needs_more", cwd=project)
    assert done.code == 2
    assert (
        "neither yields nor returns" in done.results[0]["reason"] and "'batch'" in done.results[1]["reason"]
    )


def test_a_limit_that_was_not_measured_is_no_pass(project):
    done = measured("run", "suite/work.py:clean", "--limit", "wasted_bytes=0", cwd=project)
    assert (done.code, done.result["verdict"]) == (3, "inconclusive")


def test_a_terminal_gets_a_progress_bar(project):
    write(project / "slow.py", "import time\ndef f():\n    return lambda: time.sleep(0.02)\n")
    leader, follower = pty.openpty()
    command = [*MEMLEAK, "run", "slow.py:f", "--steps", "40"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=project, stdout=subprocess.DEVNULL, stderr=follower, env=environment):
        os.close(follower)
        shown = b""
        with pytest.raises(OSError):  # how a terminal says that the program has gone
            while True:
                shown += os.read(leader, 65536)
    os.close(leader)
    assert b"slow.py:f" in shown and b"step " in shown


@pytest.mark.parametrize("arguments", [["--help"], ["list"]])
def test_help_and_list_do_not_import_torch(arguments):
    done = run([sys.executable, "-X", "importtime", "-m", "memleak", *arguments])
    assert done.code == 0 and ("int8-backward" in done.out or "doctor" in done.out)
    assert " torch\n" not in done.err


def test_exit_codes_take_precedence_in_order():
    passed, skipped = Result("a", "pass", ok=True), Result("b", "skipped")
    error, failed, bad = Result("c", "error"), Result("d", "fail"), Result("e", "error", bad_input=True)
    groups = [[passed, skipped], [skipped], [passed, error], [error, failed], [failed, bad]]
    assert [exit_code(group) for group in groups] == [0, 3, 3, 1, 2]


@pytest.mark.parametrize(
    ("text", "size"),
    [("4096", 4096), ("64MiB", 2**26), ("64 MB", 64_000_000), ("1.5gib", 3 * 2**29), ("2e-2", 0.02)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_configuration_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = (
        '[tool.memleak]\r\nmax-time = 5\r\nlimits = { peak_bytes = "1 KiB" }\r\ntolerance.error = "10%"\r\n'
    )
    (tmp_path / "pyproject.toml").write_bytes(text.encode(encoding))
    settings = load_settings(tmp_path)
    assert (settings.max_time, settings.limits) == (5, {"peak_bytes": 1024})
    assert settings.tolerance == {"error": Tolerance(0.1, 0)}


def test_a_configuration_that_is_not_utf_8_is_refused_as_toml_requires(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.memleak]\n", encoding="utf-16")
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        load_settings(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("stpes = 3", "Unknown key 'stpes'. Did you mean 'steps'"),
        ('steps = "many"', "Bad steps"),
        ('targets = "a.py"', "Bad targets"),
        ("steps =", "not valid TOML"),
    ],
)
def test_bad_configuration_is_named(tmp_path, line, message):
    write(tmp_path / "pyproject.toml", f"[tool.memleak]\n{line}\n")
    with pytest.raises(UsageError, match=message):
        load_settings(tmp_path)


def test_a_workload_that_parses_arguments_gets_its_defaults(tmp_path):
    source = """
        import argparse, memleak
        parser = argparse.ArgumentParser()
        parser.add_argument("--width", type=int, default=7)
        width = parser.parse_args().width

        def train():
            return lambda: memleak.record("width", width)
        """
    result = measured("run", f"{write(tmp_path / 'parses.py', source)}:train").result
    assert (result["verdict"], result["metrics"].get("width")) == ("pass", 7), result["reason"]
