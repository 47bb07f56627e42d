"""The remedies of `memleak fit`, against the same scripts edited by hand."""

import importlib.util

import pytest
from support import WORKLOADS, memleak, needs_emulator, write

pytestmark = [pytest.mark.slow, needs_emulator]
SCRIPT = WORKLOADS / "remediable.py"
EIGHT_BIT = ["8bit-optimizer"] * bool(importlib.util.find_spec("bitsandbytes"))
ALL = ["expandable-segments", "fused-optimizer", "release", "checkpointing", "offload-activations", "bf16"]


def fit(folder, *arguments, card="a100-40gb:4GiB", **options):
    return memleak(
        "fit",
        "--json",
        "-",
        "--gpu",
        card,
        "--values",
        "none",
        *arguments,
        cwd=folder,
        timeout=900,
        **options,
    )


@pytest.mark.parametrize("framework", ["plain", "trainer", "lightning"])
def test_each_figure_is_that_of_the_script_edited_by_hand(framework, tmp_path):
    if framework == "lightning":
        pytest.importorskip("lightning")
    done = fit(tmp_path, "--html", "fit.html", SCRIPT, framework)
    result, plan = done.result, done.result["plan"]
    rows = {row["name"]: row for row in result["remedies"]}
    unsharded = [name for name in (*ALL, *EIGHT_BIT) if name != "release" or framework != "trainer"]
    assert (done.code, list(rows)) == (1, [*unsharded, "shard"]), done.err
    assert [name for name, row in rows.items() if row["changes_results"]] == ["bf16", *EIGHT_BIT]
    assert ("TrainingArguments" in rows["checkpointing"]["how"]) == (framework == "trainer")
    assert "foreach" not in [one["kind"] for one in result["breakdown"]["advice"]]

    edited = fit(
        tmp_path, "--no-remedies", "--vary", f"edit={','.join(unsharded)}", SCRIPT, framework, "{edit}"
    )
    sharded = fit(
        tmp_path, "--no-remedies", "--world-size", rows["shard"]["cards"], SCRIPT, framework, "shard"
    )
    world = ["--world-size", plan["cards"]] * ("shard" in plan["names"])
    planned = fit(tmp_path, "--no-remedies", *world, SCRIPT, framework, *plan["names"])
    by_hand = [*edited.results, sharded.result, planned.result]
    for row, one in zip([*rows.values(), plan], by_hand, strict=True):
        peak = max(one["metrics"]["peak_bytes"], one["metrics"]["setup_peak_bytes"])
        assert row["peak_bytes"] == pytest.approx(peak, rel=0.02), row
        assert row["needed_bytes"] == pytest.approx(one["metrics"]["needed_bytes"], rel=0.02), row
        assert row["fits"] == (one["verdict"] == "pass"), row

    chart = (tmp_path / "fit.html").read_text().partition("<figcaption>Remedies")[2].partition("</figure>")[0]
    assert "the card, 4 GiB" in chart and chart.count('class="bar"') == 1 + len(rows) + (
        len(plan["names"]) > 1
    )


def test_what_is_on_already_is_left_out(tmp_path):
    done = fit(tmp_path, "--remedies", SCRIPT, "plain", *ALL, card="a100-40gb")
    assert (done.code, done.result["plan"]) == (0, None)
    assert [row["name"] for row in done.result["remedies"]] == [*EIGHT_BIT, "shard"]


def test_a_run_to_the_end_keeps_no_variable_alive_and_drops_none_that_is_read(tmp_path):
    script = """
        import torch

        def main():
            layer = torch.nn.Linear(8, 2**12, device="cuda")
            optimizer = torch.optim.AdamW(layer.parameters())
            for _ in range(6):
                out = layer(torch.ones(2**12, 8, device="cuda"))
                squares = out.square()
                squares.sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            print(squares.clone().shape)

        main()
    """
    result = fit(tmp_path, "--remedies", write(tmp_path / "job.py", script)).result
    rows = {row["name"]: row for row in result["remedies"]}
    assert rows["release"]["how"].startswith("del out at")
    for name in ("fused-optimizer", "release"):
        assert rows[name]["peak_bytes"] < 1.01 * result["metrics"]["peak_bytes"]


def test_each_remedy_has_its_largest_value_and_keeps_the_allocators_settings(tmp_path):
    script = """
        import os, sys, torch
        weight = torch.ones(2**20, device="cuda", requires_grad=True)
        for _ in range(6):
            with open("log", "x"):  # which a second run at the same time would fail at
                pass
            out = torch.nn.Identity()(weight).repeat(int(sys.argv[1]), 1)
            out.sum().backward()
            os.remove("log")
    """
    options = [
        "--remedies",
        "--headroom",
        "56MiB",
        "--vary",
        "n=1..99",
        write(tmp_path / "job.py", script),
        "{n}",
    ]
    result = fit(
        tmp_path, *options, card="t4:256MiB", env={"PYTORCH_ALLOC_CONF": "pinned_num_register_threads:2"}
    ).result
    rows = {row["name"]: row for row in result["remedies"]}
    assert rows["release"]["how"] == "del out at the end of the loop's body"
    assert rows["release"]["largest_fit"] > 1.8 * result["metrics"]["largest_fit"]
    assert rows["expandable-segments"]["how"].endswith(
        "=pinned_num_register_threads:2,expandable_segments:True"
    )
