"""The breakdown under `run`, `watch`, `gate` and `diff`."""

import json

import pytest
from support import WORKLOADS, measured, memleak, needs_emulator, needs_sim, only_finding, write

from memleak.model.breakdown import CATEGORY_METRICS

TRANSFORMER = WORKLOADS / "transformer.py"
WEIGHTS = 731_904
EMULATED = ["--device", "cuda", "--gpu", "h100"]
ADDED = "self.kept = inner.detach().float()"
TOO_LARGE = """
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Tanh()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for size in [1, 1, 2**38]:  # from 2**60 bytes on, torch refuses before it asks the allocator
        hidden = model(torch.zeros(256, 1024, device=device))
        hidden.repeat(size, 1).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    "device",
    [
        ["--device", "cpu"],
        pytest.param(["--device", "sim"], marks=[needs_sim, pytest.mark.slow]),
        pytest.param(EMULATED, marks=[needs_emulator, pytest.mark.slow]),
    ],
)
def test_a_run_too_short_to_judge_has_its_breakdown(device):
    result = measured("run", *device, "--breakdown", "--steps", 2, f"{TRANSFORMER}:train").result
    found = result["breakdown"]
    assert (result["verdict"], found["bytes"]) == ("inconclusive", result["metrics"]["peak_bytes"])
    assert found["categories"]["parameters"] == found["categories"]["gradients"] == WEIGHTS
    assert found["modules"][0]["name"].startswith("blocks.*") and found["sites"][0]["line"]


@pytest.mark.slow
@pytest.mark.parametrize("device", [[], pytest.param(EMULATED, marks=needs_emulator)])
def test_it_changes_neither_the_figures_nor_the_verdict(device):
    plain, explained = (
        measured("run", *device, *flag, f"{TRANSFORMER}:train").result for flag in ([], ["--breakdown"])
    )
    assert (plain["verdict"], plain["breakdown"]) == ("pass", None)
    common = {name: value for name, value in explained["metrics"].items() if name not in CATEGORY_METRICS}
    assert (explained["verdict"], common) == ("pass", plain["metrics"])


@pytest.mark.slow
def test_a_script_that_ends_in_its_warm_up_has_the_breakdown_of_that():
    result = measured("watch", "--breakdown", "--warmup", 20, TRANSFORMER).result
    assert (result["breakdown"]["moment"], result["breakdown"]["bytes"]) == (
        "setup",
        result["metrics"]["setup_peak_bytes"],
    )


def test_only_a_broken_limit_brings_it_unasked(tmp_path):
    write(
        tmp_path / "work.py",
        "import torch\nsmall = lambda: lambda: None\nlarge = lambda: lambda: torch.zeros(9000)",
    )
    done = measured(
        "run", "--steps", 2, "--limit", "peak_bytes=1KiB", "work.py:small", "work.py:large", cwd=tmp_path
    )
    assert done.by_function["small"]["breakdown"] is None
    assert done.by_function["large"]["breakdown"]["categories"]["temporaries"] == 36_000


@pytest.mark.parametrize(
    "options",
    [
        [],
        pytest.param(["--breakdown"], marks=pytest.mark.slow),
        pytest.param(EMULATED, marks=[needs_emulator, pytest.mark.slow]),
        pytest.param([*EMULATED, "--breakdown"], marks=[needs_emulator, pytest.mark.slow]),
    ],
)
def test_an_out_of_memory_error_has_one(tmp_path, options):
    result = measured("watch", *options, write(tmp_path / "big.py", TOO_LARGE)).result
    found, weights = result["breakdown"], 4 * 1025 * 1024
    expected = dict.fromkeys(["parameters", "gradients", "optimizer"], weights)
    assert only_finding(result)["cause"] == "large_input" and found["categories"].items() >= expected.items()
    assert found["categories"]["activations"] >= 2**20
    if "--breakdown" in options:
        assert found["moment"] == "out-of-memory" and 7 in [site["line"] for site in found["sites"]]
        assert found["refused_bytes"] == (2**58 if "cuda" in options else None)
    elif "cuda" in options:
        assert (found["moment"], found["refused_bytes"]) == ("out-of-memory", 2**58)
    else:
        assert found["moment"] == "after-out-of-memory" and "--breakdown" in " ".join(result["notes"])


@pytest.mark.slow
def test_without_a_compiler_the_verdict_stands_and_a_note_says_why(tmp_path):
    env = {"CXX": "no-such-compiler", "MEMLEAK_CACHE_DIR": str(tmp_path)}
    result = measured("run", "--breakdown", "--steps", 2, f"{TRANSFORMER}:train", env=env).result
    assert (result["verdict"], result["breakdown"]) == ("inconclusive", None)
    assert "The peak has no breakdown: it needs the counting allocator." in result["notes"]


@pytest.mark.slow
@pytest.mark.parametrize("device", [[], pytest.param(EMULATED, marks=needs_emulator)])
def test_gate_and_diff_name_the_added_line_though_every_line_has_moved(tmp_path, device):
    text = TRANSFORMER.read_text().replace("training(device)[2]", 'training(device, "autocast")[2]')
    write(tmp_path / "model.py", text)
    options = [*device, "--steps", 32, "model.py:train"]
    old = measured("gate", "--update", "--breakdown", *options, cwd=tmp_path)
    text = "# moved\n" * 5 + text.replace("return self.down(", f"{ADDED}\n        return self.down(")
    write(tmp_path / "model.py", text)
    line = 1 + [row.strip() for row in text.splitlines()].index(ADDED)
    new = measured("gate", "--markdown", "gate.md", *options, cwd=tmp_path)
    headline = "Tensors that outlive a step rose from "
    assert new.code == 1 and headline in new.err and headline in (tmp_path / "gate.md").read_text()
    write(tmp_path / "old.json", old.out), write(tmp_path / "new.json", new.out)
    compared = memleak("diff", "old.json", "new.json", "--json", "-", cwd=tmp_path)
    for done in (new, compared):
        sites = only_finding(done.result)["sites"]
        assert (done.code, [(site["line"], site["bytes"]) for site in sites]) == (
            1,
            [(line, 4 * 2**19)],  # of three layers, and of one while it is replaced
        )


@pytest.mark.parametrize("command", ["run", pytest.param("watch", marks=pytest.mark.slow)])
def test_diff_names_the_line_of_results_that_were_saved_with_no_option(tmp_path, command):
    program = """
        import os, memleak, torch
        def train():
            for _ in range(40):
                torch.zeros(int(os.environ["SIZE"]))
                yield
        if __name__ == "__main__":
            for _ in train():
                memleak.step()
    """
    target = str(write(tmp_path / "job.py", program)) + ":train" * (command == "run")
    for name, size in (("old", "10000"), ("new", "30000")):
        done = measured(command, target, env={"SIZE": size})
        assert done.result["breakdown"] is None
        write(tmp_path / name, done.out)
    finding = only_finding(memleak("diff", "old", "new", "--json", "-", cwd=tmp_path).result)
    assert [(site["line"], site["bytes"]) for site in finding["sites"]] == [(4, 80_000)]


def test_diff_takes_a_tolerance_and_refuses_bad_input(tmp_path):
    for name, peak in (("old", 100_000), ("new", 120_000)):
        result = {"name": name, "verdict": "pass", "metrics": {"peak_bytes": peak}}
        write(tmp_path / name, json.dumps({"schema": 1, "environment": {}, "results": [result]}))
    worse = memleak("diff", "old", "new", "--json", "-", cwd=tmp_path)
    assert (worse.code, only_finding(worse.result)["kind"]) == (1, "regression")
    assert memleak("diff", "old", "new", "--tolerance", "25%", cwd=tmp_path).code == 0
    for arguments, message in (
        (["old", "missing"], "missing"),
        (["old", "new", "--html", "old"], "overwrite"),
    ):
        done = memleak("diff", *arguments, cwd=tmp_path)
        assert done.code == 2 and message in done.err
