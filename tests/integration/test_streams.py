"""Standard streams that take nothing, and other failures that must not read as a finding."""

import json
import os
import subprocess

import pytest
import torch
from checkpoint.samples import run, sliced
from support import MEMLEAK, memleak, write

from memleak.cli import outputs
from memleak.model import routine_notes
from memleak.model.documents import dump_report
from memleak.model.results import Report, Result

BREAKAGES = ["closed", "full", "unread"]


def broken(how, streams, *arguments):
    """Run memleak with the streams of these numbers broken."""
    reader, writer = os.pipe()
    os.close(reader)
    place = {"closed": "&-", "full": "/dev/full", "unread": "&0"}[how]
    script = 'exec "$@" ' + " ".join(f"{number}>{place}" for number in streams) + " </dev/null"
    with open(writer, "wb") as unread:
        command = ["sh", "-c", script, "sh", *MEMLEAK, *map(str, arguments)]
        return subprocess.run(command, stdin=unread, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("how", BREAKAGES)
def test_files_are_written_and_a_pass_exits_0(tmp_path, how):
    torch.save(torch.ones(4), tmp_path / "lean.pt")
    done = broken(how, [1], "inspect", tmp_path / "lean.pt", "--json", "-", "--junit", tmp_path / "out.xml")
    assert done.returncode == 0
    assert 'tests="1" failures="0"' in (tmp_path / "out.xml").read_text()
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr
    assert ("Cannot write to standard output: No space left" in done.stderr) == (how == "full")


@pytest.mark.slow
@pytest.mark.parametrize("how", BREAKAGES)
def test_each_exit_code_stays_true_with_both_streams_broken(tmp_path, how):
    torch.save(torch.ones(4), tmp_path / "lean.pt")
    torch.save(sliced(), tmp_path / "bloated.pt")
    for name, code in (("lean.pt", 0), ("bloated.pt", 1), ("absent.pt", 2)):
        assert broken(how, [1, 2], "inspect", tmp_path / name, "--json", tmp_path / "out").returncode == code
        assert json.loads((tmp_path / "out").read_text())["results"][0]["name"].endswith(name)
    for arguments, code in ((["list"], 0), (["--help"], 0), (["emulate", "--list"], 0), (["nonsense"], 2)):
        assert broken(how, [1, 2], *arguments).returncode == code


@pytest.mark.slow
@pytest.mark.parametrize("how", BREAKAGES)
def test_a_gate_that_shows_its_workload_s_output_still_records(tmp_path, how):
    work = write(tmp_path / "work.py", "def talk():\n    return lambda: print('step')\n")
    flags = ["--device", "cpu", "--show-output", "--update", "--baseline", tmp_path / "base.json"]
    assert broken(how, [1, 2], "gate", *flags, f"{work}:talk").returncode == 0
    assert len(json.loads((tmp_path / "base.json").read_text())["workloads"]) == 1


def test_a_report_that_cannot_be_written_does_not_cost_the_others(tmp_path):
    torch.save(torch.ones(4), tmp_path / "lean.pt")
    code, _, shown = run("inspect", tmp_path / "lean.pt", "--junit", "/dev/full", "--html", tmp_path / "page")
    assert (code, "Cannot write /dev/full" in shown, (tmp_path / "page").exists()) == (2, True, True)


def test_an_error_in_memleak_is_no_finding(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "exit_code", lambda results: 1 / 0)
    code, _, shown = run("inspect", tmp_path)
    assert (code, "ZeroDivisionError" in shown) == (3, True)


def test_a_long_report_arrives_whole_through_a_stream_that_was_left_non_blocking(tmp_path):
    torch.save({f"{index}{'x' * 200}": torch.ones(1) for index in range(4)}, tmp_path / "lean.pt")
    for index in range(200):
        os.link(tmp_path / "lean.pt", tmp_path / f"{index}.pt")
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    command = [*MEMLEAK, "inspect", tmp_path, "--json", "-"]
    with subprocess.Popen(command, stdout=writer, stderr=subprocess.DEVNULL), open(reader, "rb", 0) as pipe:
        os.close(writer)
        content = b"".join(iter(lambda: pipe.read(1), b""))  # more slowly than it is written
    assert len(content) > 2**17 and len(json.loads(content)["results"]) == 201


def test_routine_notes_reach_the_terminal_only_with_verbose(tmp_path):
    notes = ["Counted optimizer steps.", routine_notes.MAY_BE_A_CACHE.format(35), "Counted seconds."]
    write(tmp_path / "saved.json", dump_report(Report({}, [Result("a", "pass", ok=True, notes=notes)])))
    quiet = memleak("report", tmp_path / "saved.json", "--json", "-")
    assert [note in quiet.err for note in notes] == [False, False, True] and quiet.result["notes"] == notes
    verbose = memleak("report", "--verbose", tmp_path / "saved.json")
    assert all(note in verbose.out for note in notes)
