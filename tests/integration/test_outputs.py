"""An output replaces only what memleak wrote, and a report holds nothing of the user's data."""

import json
import pickle
import shutil

import pytest
import torch
from support import ROOT, files_in, measured, memleak, only_finding, write

from memleak.system.errors import UsageError
from memleak.system.outputs import require_output

FORMATS = ["json", "junit", "markdown", "html"]
ALL_REPORTS = [part for name in FORMATS for part in (f"--{name}", f"out.{name}")]


@pytest.fixture
def folder(tmp_path):
    for name in "ab":
        torch.save({"w": torch.ones(100)}, tmp_path / f"{name}.pt")
    write(tmp_path / "train.py", "open('ran', 'w')\n")
    write(tmp_path / "config.json", '{"schema": 1, "lr": 0.1}\n')
    shutil.copy(ROOT / "tests/formats/results-1.json", tmp_path / "old.json")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("inspect --json a.pt b.pt", "memleak inspect --json report.json a.pt b.pt"),
        ("inspect --junit=a.pt", "memleak inspect --junit report.xml a.pt"),
        ("watch --html train.py config.json", "memleak watch --html report.html train.py config.json"),
        ("watch --snapshot train.py", "memleak watch --snapshot snapshot.pickle train.py"),
        ("run --json config.json ddp", "config.json, which is not a memleak JSON report"),
        ("report --markdown old.json old.json", "old.json, which is not a memleak Markdown report"),
        ("report --json old.json ./old.json", "would overwrite another file of this command"),
        ("watch --json new --html new train.py", "would overwrite another file of this command"),
        ("gate --update --baseline config.json ddp", "config.json is not a valid baseline"),
        ("compact a.pt b.pt", "b.pt, which is not an unchanged output of `memleak compact`"),
        ("compact --json c.pt a.pt c.pt", "would overwrite another file of this command"),
    ],
)
def test_a_file_of_the_users_is_refused_before_any_work(folder, command, advice):
    before = files_in(folder)
    done = memleak(*command.split(), cwd=folder)
    assert (done.code, files_in(folder)) == (2, before) and advice in done.err


def test_an_empty_file_and_an_earlier_report_are_replaced_even_after_an_editor(folder):
    for name in FORMATS:
        (folder / f"out.{name}").touch()
    assert memleak("inspect", *ALL_REPORTS, "a.pt", cwd=folder).code == 0
    sorted_keys = json.dumps(json.loads((folder / "out.json").read_text()), indent=2, sort_keys=True)
    (folder / "out.json").write_text(sorted_keys)
    for name in FORMATS:
        path = folder / f"out.{name}"
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert memleak("inspect", *ALL_REPORTS, "b.pt", cwd=folder).code == 0
    assert all("b.pt" in (folder / f"out.{name}").read_text() for name in FORMATS)
    with (folder / "out.markdown").open("a") as page:
        page.write("\nMy own remarks.\n")
    assert memleak("inspect", *ALL_REPORTS, "a.pt", cwd=folder).code == 2


def test_compact_replaces_its_own_output_until_that_is_saved_over(folder):
    assert [memleak("compact", name, "small.pt", cwd=folder).code for name in ("a.pt", "b.pt")] == [0, 0]
    torch.save(torch.ones(3), folder / "small.pt")
    assert memleak("compact", "a.pt", "small.pt", cwd=folder).code == 2


def test_only_a_snapshot_is_taken_for_one(tmp_path):
    (path := tmp_path / "memory.pickle").write_bytes(pickle.dumps({"segments": [], "device_traces": []}))
    require_output(path, "snapshot")
    path.write_bytes(pickle.dumps({"model": {"segments": 1}}))
    with pytest.raises(UsageError, match="not an allocator snapshot"):
        require_output(path, "snapshot")


def test_a_job_summary_is_added_to(folder):
    summary = write(folder / "summary", "## Tests\n")
    for name in ("a.pt", "b.pt"):
        memleak("inspect", "--markdown", summary, name, cwd=folder, env={"GITHUB_STEP_SUMMARY": str(summary)})
    first, *reports = summary.read_text().split("\n## ")
    assert first == "## Tests\n" and ["a.pt" in reports[0], "b.pt" in reports[1]] == [True, True]


def test_a_report_does_not_replace_what_the_program_wrote_meanwhile(tmp_path):
    write(tmp_path / "train.py", "open('metrics' + '.json', 'w').write('{}')")
    done = memleak("watch", "--json", "metrics.json", "train.py", cwd=tmp_path)
    assert (done.code, (tmp_path / "metrics.json").read_text()) == (2, "{}")


def test_reports_have_no_keys_from_data_no_hidden_output_and_no_whole_paths(tmp_path):
    workloads = """
        import json, os, types
        import torch
        from helpers.keeping import keep

        def leaks():
            user, name = os.environ["USERS"].split()
            state = {"sessions": {user: types.SimpleNamespace(**{name: []})}}
            return lambda: keep(getattr(state["sessions"][user], name))

        def raises():
            print(os.environ["USERS"].upper())
            print("::error::forged")
            json.loads("::" + os.getcwd())
    """
    project = tmp_path / "my project"
    write(project / "work.py", workloads)
    write(tmp_path / "site/helpers/__init__.py", "")
    write(
        tmp_path / "site/helpers/keeping.py",
        "import torch\ndef keep(items):\n    items.append(torch.ones(9))",
    )
    environment = {"USERS": "ann@example.com patient_" + "4711", "PYTHONPATH": str(tmp_path / "site")}
    targets = [f"{project}/work.py:{name}" for name in ("leaks", "raises")]
    done = memleak(
        "run", "--device", "cpu", "--steps", 40, *ALL_REPORTS, *targets, cwd=project, env=environment
    )
    for text in ((project / f"out.{name}").read_text().lower() for name in FORMATS):
        assert not [
            one for one in ("ann@", "patient_", "forged", str(tmp_path), "/lib/python") if one in text
        ]
    leaks, raises = json.loads((project / "out.json").read_text())["results"]
    assert only_finding(leaks)["retainers"] == ["state['sessions'][...][...] (list, 45 items) -> Tensor"]
    assert (leaks["name"], only_finding(leaks)["sites"][0]["file"]) == ("work.py:leaks", "helpers/keeping.py")
    assert 'File "work.py"' in raises["traceback"] and 'File "json/decoder.py"' in raises["traceback"]
    assert "ANN@EXAMPLE.COM" in done.out and ": :error::forged" in done.out


def test_a_key_that_a_library_spells_out_is_shown(tmp_path):
    script = """
        import memleak, torch
        weight = torch.ones(1, requires_grad=True)
        weight.sum().backward()
        optimizer = torch.optim.SGD([weight], momentum=0.9)
        optimizer.step()
        (entry,) = optimizer.state.values()
        (key,) = entry
        del optimizer
        for _ in range(60):
            entry[key] = torch.cat([entry[key], torch.ones(100)])
            memleak.step()
    """
    finding = only_finding(measured("watch", write(tmp_path / "state.py", script)).result)
    assert finding["retainers"][0].startswith("entry['momentum_buffer']")


def test_an_address_among_a_checkpoints_keys_is_not_shown(tmp_path):
    torch.save({"users": {"ann@example.com": torch.ones(50_000)[:1]}}, tmp_path / "a.pt")
    done = memleak("inspect", "--json", "-", "a.pt", cwd=tmp_path)
    assert only_finding(done.result)["retainers"][0].startswith("users.(key) ") and "ann@" not in done.out


def test_no_printed_line_starts_with_a_ci_command(tmp_path):
    report = json.loads((ROOT / "tests/formats/results-1.json").read_text())
    forged = "::error::one\n  ::stop-commands::two"
    report["results"][0] |= {"name": "::set-output", "notes": [forged], "reason": forged, "traceback": forged}
    write(tmp_path / "saved.json", json.dumps(report))
    for name in FORMATS:
        done = memleak("report", f"--{name}", "-", "saved.json", cwd=tmp_path)
        lines = (done.out + done.err).splitlines()
        assert "stop-commands" in done.out and not [line for line in lines if line.lstrip().startswith("::")]
