"""One cause is one finding, and it names that cause."""

import ctypes.util

import pytest
from support import WORKLOADS, measured, only_finding

FILE = WORKLOADS / "causes.py"


@pytest.fixture(scope="module")
def results():
    return measured("run", FILE).by_function


@pytest.mark.slow
def test_a_loop_through_a_nodes_hook(results):
    finding = only_finding(results["hook_on_a_node"])
    assert "record_norm" in finding["retainers"][0] and "hook on a grad_fn" in finding["hint"]


@pytest.mark.slow
def test_gradients_that_were_made_with_their_graph(results):
    assert "create_graph=True" in only_finding(results["gradients_with_graphs"])["hint"]


@pytest.mark.slow
def test_growth_that_speeds_up_says_so(results):
    finding = only_finding(results["prefixes"])
    assert "accelerating" in finding["message"] and finding["per_step"] == pytest.approx(4 * 256, rel=0.1)


@pytest.mark.parametrize("name", ["native", "native_beside_a_log"])
@pytest.mark.slow
def test_native_growth_is_called_native(results, name):
    finding = only_finding(results[name])
    assert (finding["resource"], finding["sites"][0]["source"]) == ("native", "malloc(2048)")
    assert finding["per_step"] == pytest.approx(2048, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jemalloc", "tcmalloc_minimal"])
def test_a_preloaded_allocator_is_read_by_its_own_counters(name):
    library = ctypes.util.find_library(name) or pytest.skip(f"lib{name} is not installed")
    results = measured(
        "run", f"{FILE}:native", f"{FILE}:no_native_leak", env={"LD_PRELOAD": library}
    ).by_function
    finding = only_finding(results["native"])
    assert finding["resource"] == "native" and finding["per_step"] == pytest.approx(2048, rel=0.05)
    assert results["no_native_leak"]["verdict"] == "pass"
    assert "native" in results["no_native_leak"]["coverage"]["smallest_rates"]


@pytest.mark.slow
def test_compiled_code_is_blamed_on_its_source_and_not_on_what_was_generated(tmp_path):
    outcome = measured(
        "run", "--steps", 64, f"{FILE}:compiled", env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    )
    (site,) = only_finding(outcome.result)["sites"]
    assert "lambda tensor: tensor * 2" in site["source"] and str(tmp_path) not in str(site)


@pytest.mark.slow
def test_compilation_does_not_count_against_the_time_limit():
    result = measured("run", "--max-time", 3, f"{FILE}:compiled_and_healthy").result
    assert result["verdict"] == "pass" and not result["coverage"]["is_cut_short"]


def test_a_slow_step_passes_on_few_steps_and_says_that_time_ran_out():
    result = measured("run", "--max-time", 4, f"{FILE}:slow_step").result
    assert result["verdict"] == "pass" and 8 <= result["steps"] < 32, result["reason"]
    assert result["coverage"]["is_cut_short"] and "time limit of 4 s" in result["notes"][0]
