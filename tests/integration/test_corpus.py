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
    "detach()": ["loss_sum_keeps_graph", "hidden_state_not_detached", "cpp_only_saved_tensors"],
    "remove()": ["forward_hook_each_step", "grad_hook_each_step"],
    "save_for_backward": ["ctx_output_attribute", "ctx_owner_cycle"],
    "view of its own output": ["ctx_saves_view_of_output"],
    "create_graph": ["create_graph_backward"],
    "maxsize": ["lru_cache_on_method"],
    "id()": ["id_keyed_map"],
    "traceback": ["exception_keeps_frames"],
    "slice of 128 B": ["slice_keeps_storage"],
    ".numpy()": ["numpy_keeps_storage"],
    "C++ cache": ["autocast_cache_not_cleared", "jit_trace_each_step"],
    "optimizer keeps": ["param_group_each_step"],
    "this one keeps growing": ["kv_cache_not_reset", "doubling_buffer"],
    "allocates without freeing": ["native_malloc"],
    "Close the files": ["shard_fd_not_closed"],
    "Signal the thread": ["prefetch_thread_abandoned"],
    "join the process": ["loader_iterators_keep_workers"],
    "No variable holds": ["config_patch_each_step"],
    "Nothing empties": [
        "compile_recompiles",
        "eval_outputs_every_10",
        "starts_after_step_30",
        "scalar_tensor_list",
        "hidden_under_batch_noise",
        "background_thread_results",
        "request_records",
    ],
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
    (advice,) = [words for words, names in HINTS.items() if row["case"] in names]
    assert advice in finding["hint"]
    if row["retainer"]:
        assert row["retainer"].rpartition(".")[2] in re.findall(r"\w+", finding["retainers"][0])
    site = finding["sites"][0]
    assert site["file"] == f"{row['case']}.py" and site["line"] in row["lines"]
    if row["tensor_bytes_per_step"]:
        assert finding["per_step"] == row["tensor_bytes_per_step"]
