"""The corpus: model-labelled workloads with known answers, most of them modelled on public bug reports."""

import json
import re
from pathlib import Path

import pytest
import torch
from support import measured

pytestmark = pytest.mark.slow
CORPUS = Path(__file__).parents[1] / "corpus"
ROWS = json.loads((CORPUS / "truth.json").read_text())
HINTS = {
    "loss_sum_keeps_graph": "detach()",
    "forward_hook_each_step": "remove()",
    "grad_hook_each_step": "remove()",
    "id_keyed_map": "id()",
    "slice_keeps_storage": "slice of 128 B",
    "exception_keeps_frames": "traceback",
    "create_graph_backward": "create_graph",
    "ctx_output_attribute": "save_for_backward",
    "autocast_cache_not_cleared": "C++",
}
# One uses a setting that torch 2.6 lacks, and the other is a leak in torch itself that 2.10 did not have.
OLDEST_TORCH = {"compile_recompiles": "2.7", "config_patch_each_step": "2.13"}


def target_of(row):
    return f"{row['case']}.py:{row['function']}"


def cases(*, leaks):
    for row in ROWS:
        oldest = OLDEST_TORCH.get(row["case"], "2")
        too_old = pytest.mark.skipif(
            torch.__version__ < oldest, reason=f"its label holds from torch {oldest}"
        )
        if row["leaks"] == leaks:
            yield pytest.param(row, id=target_of(row), marks=too_old)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def results(request):
    done = measured(
        "run", *map(target_of, ROWS), "--device", request.param, cwd=CORPUS / "cases", timeout=1800
    )
    return {result["name"]: result for result in done.results}


@pytest.mark.parametrize("row", list(cases(leaks=False)))
def test_a_healthy_workload_passes(results, row):
    result = results[target_of(row)]
    assert result["verdict"] == "pass", result["reason"] or result["findings"]


@pytest.mark.parametrize("row", list(cases(leaks=True)))
def test_a_leak_gives_one_finding_with_its_rate_line_and_retainer(results, row):
    result = results[target_of(row)]
    assert result["verdict"] == "fail", result["reason"]
    (finding,) = result["findings"]
    assert ("cycle" if finding["kind"] == "cycle" else finding["resource"]) == row["resource"]
    assert HINTS.get(row["case"], "") in (finding["hint"] or "")
    if row["retainer"]:
        assert row["retainer"].rpartition(".")[2] in re.findall(r"\w+", finding["retainers"][0])
    site = finding["sites"][0]
    assert site["file"] == f"{row['case']}.py" and site["line"] in row["lines"]
    if row["tensor_bytes_per_step"]:
        assert finding["per_step"] == row["tensor_bytes_per_step"]
