import io
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from render import samples
from render.samples import MIB, healthy, leaking, report, series
from rich.cells import cell_len

from memleak.model.results import Result
from memleak.model.site import Site
from memleak.render import terminal


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def ordinary_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.delenv("FORCE_COLOR", raising=False)


def shown(*results, stream=io.StringIO):
    output = stream()
    terminal.show(report(*results), output)
    return output.getvalue()


def on_screen(*results):
    return re.sub(r"\x1b\[[\d;]*m", "", shown(*results, stream=Terminal))


def test_a_leak_and_its_fix_at_80_columns():
    assert on_screen(leaking(), healthy()).splitlines() == [
        "verdict  name             device  steps     peak  trend",
        "──────────────────────────────────────────────────────────",
        "FAIL     train.py:faulty  cpu       128  548 MiB  ▁▂▃▄▅▆▇█",
        "PASS     train.py:fixed   cpu       128    8 MiB  ▁▁▁▁▁▁▁▁",
        "",
        "FAIL  train.py:faulty",
        "      Tensor memory on cpu grows by 4 MiB per step.   ▁▂▃▄▅▆▇█",
        "      allocated at   train.py:31   512 MiB   loss = criterion(model(x), y)",
        "      kept alive by  meter.total -> grad_fn (512 chained nodes) -> saved tensors",
        "      out of memory  in about 19,400 steps",
        "      hint           add loss.detach() or loss.item() to the total, not loss",
        "",
        "1 failed, 1 passed",
    ]


def test_summary_is_the_table_alone():
    output = io.StringIO()
    terminal.summary(report(leaking(), healthy()), output)
    assert output.getvalue().splitlines() == shown(leaking(), healthy()).splitlines()[:4]


def test_each_status_has_its_own_word():
    output = shown(*samples.every_status())
    labels = [line.split()[0] for line in output.splitlines()[2:10]]
    assert labels == ["FAIL", "PASS", "CAUGHT", "PASS", "MISSED", "INCONCLUSIVE", "ERROR", "SKIPPED"]
    assert output.splitlines()[-1] == (
        "2 failed, 1 missed an expected finding, 1 ended in an error, 1 inconclusive, "
        "1 caught as expected, 2 passed, 1 skipped"
    )


def test_checkpoints_get_a_table_of_their_own():
    rows = [line.split() for line in shown(healthy(), samples.bloated()).splitlines()]
    assert ["verdict", "name", "file", "used", "wasted"] in rows
    assert ["FAIL", "runs/model.pt", "41", "MiB", "10", "MiB", "30", "MiB"] in rows


def test_a_result_without_steps_shows_all_its_metrics():
    metrics = {"reserved_bytes": 4 * MIB, "allocated_bytes": 3 * MIB, "segments": 12345}
    output = shown(Result("snapshot.pickle", "pass", ok=True, metrics=metrics))
    assert output.split()[:4] == ["verdict", "name", "reserved", "allocated"]
    assert "segments 12,345" in output


def test_a_gate_run_shows_the_change_in_peak():
    assert "10 MiB     8 MiB  +25.0%" in shown(samples.regressed())


def test_sim_and_the_fallback_probe_are_labelled():
    assert "simulated" not in shown(healthy())
    assert "not a GPU" in shown(healthy(device="sim:0", probe="sim"))
    assert re.search(r"cpu\* .*\n\* Counted by the python fallback", shown(healthy(probe="python")))


def test_ranks_are_told_apart():
    assert re.findall(r"\(rank (\d)\)", shown(healthy(rank=0), healthy(rank=1))) == ["0", "1"]


def test_no_results():
    assert shown().strip() == "No results"


def test_a_long_name_folds_between_its_parts():
    name = "tests/models/test_transformer.py::TestDecoder::test_cache_is_released[float16-8]"
    rows = on_screen(healthy(name)).splitlines()[2:-2]
    assert rows[0].split()[:2] == ["PASS", "tests/models/test_transformer.py::"]
    assert rows[0].split()[1] + "".join(row.strip() for row in rows[1:]) == name


@pytest.mark.parametrize("columns", ["1", "30", "50", "80"])
def test_numbers_stay_whole_at_any_width(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns)
    output = on_screen(healthy("n" * 90, steps=1234567, metrics={"peak_bytes": 1023.25 * MIB}))
    assert "1,234,567  1023.25 MiB" in output
    assert output.split("\n\n")[0].split("\n", 2)[2].count("n") == 90


def test_a_continued_site_is_indented_under_its_first_row():
    sites = [Site("kernels/zero3.py", line, MIB, source="x" * 50) for line in (1, 2)]
    lines = on_screen(leaking(findings=[samples.growth(sites=sites)])).splitlines()
    assert [line[21:] for line in lines[6:9]] == [
        "kernels/zero3.py:1   1 MiB",
        "  " + "x" * 50,
        "kernels/zero3.py:2   1 MiB",
    ]


def test_a_size_is_not_parted_from_its_unit():
    for padding in range(55, 75):
        assert "11.72 KiB" in on_screen(healthy(reason=f"{'x' * padding} by 11.72 KiB per step"))


@settings(max_examples=60, deadline=None)
@given(st.text("ab /:._漢", min_size=1, max_size=300))
def test_wrapping_fits_and_loses_nothing(text):
    lines = on_screen(healthy(reason=text)).splitlines()
    assert max(map(cell_len, lines)) <= 80
    assert "".join(lines[5:-1]).replace(" ", "") == text.replace(" ", "")


def test_everything_fits_80_columns():
    results = [*samples.every_status(), samples.regressed()]
    assert max(map(cell_len, on_screen(*results).splitlines())) <= 80


def test_piped_output_is_plain_and_unwrapped():
    path = "/data/" + "long-folder/" * 20 + "model.pt"
    output = shown(samples.bloated(path))
    assert "\x1b" not in output
    assert output.count(path) == 2


def test_colour_needs_a_terminal_and_no_no_color(monkeypatch):
    assert "\x1b[" in shown(leaking(), stream=Terminal)
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[" in shown(leaking())
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in shown(leaking(), stream=Terminal)


def test_user_text_stays_text():
    output = shown(samples.awkward())
    assert output.count(r"[bold]x[/] [/nope] :smile: \x1b[31mred\x07\x00\x9b \u202e\udc80") >= 12
    assert output.replace("\n", "").isprintable()
    assert on_screen(samples.awkward()).replace("\n", "").isprintable()


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "cp437"])
def test_a_stream_that_is_not_utf8(encoding):
    stream = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    terminal.show(report(leaking("漢.py:train"), healthy(), samples.bloated()), stream)
    lines = stream.buffer.getvalue().decode(encoding).splitlines()
    assert lines[2] == r"FAIL     \u6f22.py:train  cpu       128  548 MiB  _.-~=+*#"
    assert set(lines[1]) == {"-"}


def test_the_sparkline_shows_the_series_at_fault():
    assert shown(samples.leaking_descriptors()).count("▁▂▃▄▅▆▇█") == 2


def test_noise_in_a_passing_run_looks_flat():
    assert "▁▁▁▁▁▁▁▁" in shown(healthy(series=[series(1)]))


def test_importing_it_stays_light():
    code = "import sys, memleak.render.terminal, memleak.cli.report_command; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "rich" in loaded.split()
    assert not {"torch", "jinja2", "numpy"} & set(loaded.split())
