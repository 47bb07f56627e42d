"""`%%memleak` and the display of results, on a real kernel."""

import json
import re

import pytest
from kernel import kernel
from support import MEMLEAK, memleak, needs_emulator, write

MIB = 1024**2
START = "%load_ext memleak\nimport dataclasses, json, memleak, torch"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with kernel(tmp_path_factory.mktemp("kernel")) as run:
        assert run("%load_ext memleak\nimport sys; print('torch' in sys.modules)").printed == "False\n"
        assert run(START).status == "ok"
        yield run


def result_of(run, name="result"):
    return json.loads(run(f"print(json.dumps(dataclasses.asdict({name})))").printed)


def holders_of(result):
    return {holder["path"]: holder["bytes"] for holder in result["holders"]}


def follow_the_cure(run, result):
    """Run the code in the note, and return the bytes that it frees."""
    (note,) = result["notes"]
    run("before = memleak.holders('cpu')")
    assert run(note.split("`")[1]).status == "ok"
    run("after = memleak.holders('cpu')")
    before, after = (result_of(run, name)["metrics"]["resident_bytes"] for name in ("before", "after"))
    return before - after


def test_the_first_cell_s_peak_has_none_of_memleak_s_own_tensors(tmp_path):
    with kernel(tmp_path) as run:
        run(START)
        run("%%memleak --device cpu result\nkept = torch.zeros(1024)")
        tables = {table["title"]: table["rows"] for table in result_of(run)["tables"]}
    assert [row[1:] for row in tables["At the peak"]] == [[4096, "kept = torch.zeros(1024)"]]


def test_a_cell_has_a_peak_and_names_what_it_left(run):
    cell = run("""
        %%memleak --device cpu result
        kept = [torch.zeros(1024) for _ in range(5)]
        total = torch.ones(2**20)[0].clone()
        torch.zeros(2**18)
    """)
    result = result_of(run)
    assert result["metrics"] == {"peak_bytes": 4 * MIB + 20_484, "retained_bytes": MIB + 20_484}
    assert holders_of(result) == {
        f"Out[{cell.number}] -> Tensor": MIB,
        "kept (list, 5 items) -> Tensor": 20_480,
        "total -> Tensor": 4,
    }
    assert cell.status == "ok" and cell.value["text/plain"].startswith("tensor([0.")
    (shown,) = cell.displays
    for text in (shown["text/plain"], shown["text/html"]):
        assert f"Out[{cell.number}]" in text and f"In[{cell.number}]:3" in text
    assert follow_the_cure(run, result) == MIB


def test_a_variable_outranks_the_output_and_a_semicolon_keeps_none(run):
    run("%%memleak --device cpu result\nweights = {'a': [torch.zeros(99)]}\nweights['a'][0]")
    (path,) = holders_of(result_of(run))
    assert path.startswith("weights")
    cell = run("%%memleak --device cpu result\n'é', torch.zeros(99) ;  # quiet")
    assert cell.value is None and result_of(run)["metrics"] == {"peak_bytes": 396, "retained_bytes": 0}


def test_an_error_stays_an_error_and_its_traceback_is_named(run):
    run("def train():\n    batch = torch.zeros(2**21)\n    raise ValueError('<b>no</b>')")
    cell = run("%%memleak --device cpu result\ntrain()")
    assert cell.status == "error" and [error["ename"] for error in cell.errors] == ["ValueError"]
    assert "&lt;b&gt;no" in cell.displays[0]["text/html"] and "<b>" not in cell.displays[0]["text/html"]
    result = result_of(run)
    assert result["verdict"] == "error"
    assert holders_of(result) == {"sys.last_traceback -> frame of train() local batch -> Tensor": 8 * MIB}
    assert follow_the_cure(run, result) == 8 * MIB


def test_a_limit_fails_a_cell_that_fills_the_place_of_a_freed_tensor(run):
    run("x = torch.zeros(2**24)")  # large enough to be mapped, so that its address comes back
    cell = run("%%memleak --device cpu --limit retained_bytes=1MiB result\ndel x\nx = torch.zeros(2**24)")
    (finding,) = result_of(run)["findings"]
    assert (finding["value"], finding["retainers"]) == (64 * MIB, ["x -> Tensor: 64 MiB"])
    assert [(site["file"], site["line"]) for site in finding["sites"]] == [(f"In[{cell.number}]", 3)]


@pytest.mark.parametrize(
    ("line", "body", "cause"),
    [
        ("--devise cpu", "", "No such option"),
        ("--device tpu", "", "unknown device 'tpu'"),
        ("--limit peek_bytes=1", "", "Did you mean 'peak_bytes'?"),
        ("--limit peak_bytes", "", "METRIC=SIZE"),
        ("a.b", "", "cannot be the name"),
        ("", "await other()", "awaits at its top level"),
    ],
)
def test_bad_usage_is_refused_before_the_cell_runs(run, line, body, cause):
    cell = run(f"%%memleak {line}\nprint('it ran')\n{body}")
    assert cell.status == "error" and cause in cell.printed
    assert "it ran" not in cell.printed and not cell.displays


def test_a_result_displays_itself(run):
    shown = run(
        "leak = []\nmemleak.check(lambda: leak.append(torch.zeros(3001)), device='cpu', steps=64)"
    ).value
    for text in (shown["text/plain"], shown["text/html"]):
        assert "FAIL" in text and "grows by 11.72 KiB" in text and "leak (list" in text
        assert re.search(r"allocated at +In\[\d+\]:2", text)
    assert "&lt;lambda&gt;" in shown["text/html"] and "<lambda>" in shown["text/plain"]


@pytest.mark.slow
@needs_emulator
def test_a_kernel_on_an_emulated_card(tmp_path):
    with kernel(tmp_path, [*MEMLEAK, "emulate", "--gpu", "t4"]) as run:
        run(START)
        run("def train():\n    kept = torch.empty(2**31, device='cuda')\n    return kept + 1")
        cell = run("%%memleak result\nsmall = torch.zeros(256, device='cuda')\ntrain()")
        result = result_of(run)
    assert [error["ename"] for error in cell.errors] == ["OutOfMemoryError"]
    assert (result["device"], result["emulated"], result["gpu"]) == ("cuda:0", True, "t4")
    assert result["metrics"]["peak_bytes"] == 2**33 + 1024
    assert holders_of(result) == {
        "sys.last_traceback -> frame of train() local kept -> Tensor": 2**33,
        "small -> Tensor": 1024,
    }
    assert "Measured on an emulated t4" in cell.displays[0]["text/html"]


def test_watch_refuses_a_notebook_with_the_cure(tmp_path):
    write(tmp_path / "my train.ipynb", '{"cells": [], "nbformat": 4}')
    done = memleak("watch", "my train.ipynb", cwd=tmp_path)
    assert done.code == 2
    assert "jupyter nbconvert --to script 'my train.ipynb'" in done.err and "%%memleak" in done.err
