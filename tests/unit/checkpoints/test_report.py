import pytest
import torch
from checkpoint.samples import run, sliced
from safetensors.torch import save_file

import memleak


def inspected(state, tmp_path, **options):
    torch.save(state, tmp_path / "state.pt")
    return memleak.inspect_checkpoint(tmp_path / "state.pt", **options)


@pytest.mark.parametrize(
    ("used", "wasted", "verdict"),
    [(1, 65536, "pass"), (1, 65537, "fail"), (900_000, 100_000, "pass"), (899_999, 100_001, "fail")],
)
def test_waste_must_be_over_both_thresholds(tmp_path, used, wasted, verdict):
    result = inspected(torch.zeros(used + wasted, dtype=torch.uint8)[:used], tmp_path)
    assert (result.verdict, result.ok, result.metrics["wasted_bytes"]) == (verdict, verdict == "pass", wasted)
    assert bool(result.notes) == (verdict == "pass")


def test_thresholds_come_from_arguments_flags_and_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert inspected(sliced(), tmp_path, max_waste_bytes="1MiB").ok
    assert inspected(sliced(), tmp_path, max_waste_share="99.9%").ok
    assert run("inspect", "state.pt")[0] == 1
    assert run("inspect", "state.pt", "--max-waste-share", "100%")[0] == 0
    assert run("inspect", "state.pt", "--max-waste-share", "lots")[0] == 2
    (tmp_path / "pyproject.toml").write_text('[tool.memleak]\nmax-waste-bytes = "1MiB"\n')
    assert run("inspect", "state.pt")[0] == 0
    assert run("inspect", "state.pt", "--max-waste-bytes", "0")[0] == 1


def test_finding_names_the_worst_keys_first_and_the_cure(tmp_path):
    state = {f"w{index}": torch.ones(10 + index, 1024)[0] for index in range(12)}
    (finding,) = inspected({"model": state}, tmp_path).findings
    assert (finding.kind, finding.resource) == ("checkpoint_bloat", "checkpoint")
    assert finding.retainers[0] == "model.w11 (float32, shape [1024]) -> storage 11 (84 KiB, 80 KiB unused)"
    assert finding.retainers[10:] == ["2 more storages, with 76 KiB"]
    assert "memleak.compact(state)" in finding.hint
    assert f"memleak compact {tmp_path / 'state.pt'}" in finding.hint


def test_breakdown_shows_optimizer_state(tmp_path):
    model = torch.nn.Linear(100, 100, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(100)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "tied": model.state_dict(), "optimizer": optimizer.state_dict()}
    result = inspected(state | {"ema": {"weight": model.weight.half()}}, tmp_path)
    assert result.tables[0].rows == [
        ["optimizer", "float32", 3, 80_004, 0],
        ["model", "float32", 1, 40_000, 0],
        ["ema", "float16", 1, 20_000, 0],
        ["tied", "float32", 1, 0, 0],
    ]
    assert result.ok
    assert "78.13 KiB is optimizer state" in result.notes[0]


def test_long_breakdown_is_cut_and_still_adds_up(tmp_path):
    result = inspected(list(torch.ones(60, 8)[:50]), tmp_path)
    rows = result.tables[0].rows
    assert len(rows) == 21
    assert [sum(row[column] for row in rows) for column in (2, 3, 4)] == [50, 1600, 320]


def test_keys_cannot_break_the_line_or_steer_the_terminal(tmp_path):
    result = inspected({"a\n\x1b[2J" + "b" * 5000: torch.ones(50_000)[:1]}, tmp_path)
    assert result.findings[0].retainers[0].isprintable()
    assert len(result.findings[0].retainers[0]) < 400


def test_duplicates_within_and_across_files(tmp_path):
    weight, frozen = torch.randn(1000), torch.randn(500)
    state = {
        "embed": weight,
        "tied": weight,
        "head": weight.clone(),
        "other": torch.randn(1000),
        "frozen": frozen,
    }
    assert "duplicate_bytes" not in inspected(state, tmp_path).metrics
    save_file({"again": frozen}, tmp_path / "b.safetensors")
    torch.save([weight], tmp_path / "c.pt", _use_new_zipfile_serialization=False)
    paths = [tmp_path / name for name in ("state.pt", "b.safetensors", "c.pt")]
    code, results, _ = run("inspect", "--duplicates", *paths)
    assert (code, [result["metrics"]["duplicate_bytes"] for result in results]) == (0, [4000, 2000, 4000])
    assert results[0]["tables"][1]["rows"] == [["head", "embed", 4000]]
    assert results[1]["tables"][1]["rows"] == [["again", f"frozen in {paths[0]}", 2000]]


def test_report_cannot_overwrite_a_checkpoint(tmp_path):
    inspected(sliced(), tmp_path)
    code, _, shown = run("inspect", tmp_path / "state.pt", "--markdown", tmp_path / "state.pt")
    assert (code, "would overwrite" in shown) == (2, True)
    assert memleak.inspect_checkpoint(tmp_path / "state.pt").metrics["tensor_bytes"] == 1024


def test_state_in_place_of_a_path():
    with pytest.raises(memleak.UsageError, match="path of a saved checkpoint, not a dict"):
        memleak.inspect_checkpoint(sliced())
