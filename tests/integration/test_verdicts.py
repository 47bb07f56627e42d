"""Each kind and shape of growth, and what only looks like it, through `memleak run`."""

import pytest
from support import WORKLOADS, measured, needs_sim, only_finding, write


@pytest.fixture(scope="module")
def outcome():
    return measured("run", "kinds.py", cwd=WORKLOADS)


@pytest.mark.slow
def test_every_workload_gets_the_findings_it_expects(outcome):
    wrong = {r["name"]: (r["verdict"], r["reason"], r["findings"]) for r in outcome.results if not r["ok"]}
    assert wrong == {}
    assert (len(outcome.results), outcome.code) == (33, 0)


@pytest.mark.parametrize(
    ("function", "per_step", "source", "retainer"),
    [
        ("bare_storage", 1024, "untyped_storage", "storages (list"),
        ("every_25th", 160, "KEPT.append", "kinds.KEPT (list"),
        ("starts_at_120", 4, "KEPT.append", "kinds.KEPT (list"),
        ("lengthens_under_noise", 1024, "torch.cat", "history -> Tensor"),
        ("attached_total", 256, "weight.exp()", "meter.total -> grad_fn ("),
        ("ends_by_itself", 400, "outputs.append", "outputs (list"),
        ("one_per_epoch", 4 / 150, "KEPT.append", "kinds.KEPT (list"),
        (
            "object_cycle",
            2000,
            "node.payload",
            "the cycle Holder.itself -> Holder, which holds Holder.payload",
        ),
        ("class_per_step", 2000, "batch = torch.zeros", "the cycle class Local"),
        ("copies_the_model", 400, "copy.deepcopy", "snapshots (list"),
        ("registers_buffers", 40, "register_buffer", "model._buffers (dict"),
        (
            "registers_at_exit",
            40,
            "total = ",
            "a callback that only C code refers to: <lambda>() closure total",
        ),
        ("mallocs_among_temporaries", 1008, "libc.malloc", "C or C++ code"),
        ("keeps_futures", 40, "set_result", "C++, probably through pending (list"),
        ("wraps_buffers", 100_550, "frombuffer", "batches (list"),
        ("many_loops_through_cpp", 200 * (40 + 4), "leaves = ", "no variable, but a cycle through C++"),
        ("large_bytes", 10_050, "bytes(10_000)", "log (list"),
        ("growing_string", 1000, "holder.text +=", "holder"),
        ("shared_memory", 65536, "KEPT[-1][0]", "kinds.KEPT (list"),
    ],
)
@pytest.mark.slow
def test_the_finding_has_the_rate_the_line_and_the_retainer(outcome, function, per_step, source, retainer):
    finding = only_finding(outcome.by_function[function])
    assert finding["per_step"] == pytest.approx(per_step, rel=0.01)
    assert source in finding["sites"][0]["source"]
    assert finding["retainers"][0].startswith(retainer)


@pytest.mark.slow
def test_a_growing_checkpoint_is_named_with_its_rate(outcome):
    finding = only_finding(outcome.by_function["checkpoint_grows"])
    assert finding["per_step"] == pytest.approx(1024, rel=0.01)
    assert "step-#.pt" in finding["message"]


@pytest.mark.slow
def test_a_bounded_container_is_run_until_it_is_full(outcome):
    assert outcome.by_function["deque_of_3000"]["metrics"]["resident_bytes"] == 3000 * 400


def test_a_short_run_says_where_bounded_growth_ends():
    done = measured("run", "kinds.py:deque_of_3000", "kinds.py:huge_deque", "--steps", 40, cwd=WORKLOADS)
    small, huge = done.results
    assert small["verdict"] == "inconclusive"
    assert "window stops at 3,000 items, after about 3,000 steps and 1.14 MiB" in small["reason"]
    assert "does not fit" in only_finding(huge)["message"]


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("sim", marks=needs_sim), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_bytes_are_exact(device):
    result = measured(
        "run", "kinds.py:exact", "--device", device, "--steps", 40, "--warmup", 3, cwd=WORKLOADS
    ).result
    finding = only_finding(result)
    assert (finding["per_step"], result["steps"]) == (12004, 40)
    assert result["device"].startswith(device)
    assert finding["steps_until_full"] > 0
    expected = {
        "resident_bytes": 4000 + 43 * 12004,
        "peak_bytes": 4000 + 42 * 12004 + 20000,
        "step_peak_bytes": 20000,
        "setup_peak_bytes": 4000 + 2 * 12004 + 20000,
    }
    assert result["metrics"].items() >= expected.items()


@needs_sim
def test_growth_on_the_host_is_caught_from_a_device():
    result = measured("run", "kinds.py:offloads", "--device", "sim", "--steps", 32, cwd=WORKLOADS).result
    finding = only_finding(result)
    assert (result["device"], result["probe"], finding["device"], finding["per_step"]) == (
        "sim",
        "sim",
        "cpu",
        400,
    )


def test_too_little_evidence_is_never_a_pass():
    short = measured("run", "kinds.py:logs_three_numbers", "--steps", 10, cwd=WORKLOADS)
    assert (short.code, short.result["verdict"]) == (3, "inconclusive")
    assert "at least 32" in short.result["reason"]
    late = measured("run", "kinds.py:single_late_allocation", "--steps", 100, cwd=WORKLOADS).result
    assert late["verdict"] == "inconclusive"
    assert "still rising at step 96" in late["reason"] and "400 steps" in late["reason"]


def test_the_time_limit_ends_a_slow_run_and_says_what_would_settle_it(tmp_path):
    write(tmp_path / "slow.py", "import time\ndef slow():\n    return lambda: time.sleep(0.1)\n")
    result = measured("run", "slow.py:slow", "--max-time", 1, cwd=tmp_path).result
    assert result["verdict"] == "inconclusive"
    assert "--max-time" in result["reason"]


LIBRARY_AND_USER = """
    import torch, vendor.cache
    mine = []
    def library_only():
        return vendor.cache.lookup
    def heap_only():
        return vendor.cache.log
    def both():
        def step():
            vendor.cache.lookup()
            mine.append(torch.zeros(1))
        return step
    def called_back():
        return lambda: vendor.cache.call(lambda: mine.append(torch.zeros(1)))
"""


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "app.py", LIBRARY_AND_USER)
    write(
        tmp_path / "vendor" / "cache.py",
        """
        import torch
        table = []
        def lookup():
            table.append(torch.zeros(1000))
        def log():
            table.append(str(len(table)) * 100)
        def call(callback):
            callback()
        """,
    )
    return tmp_path


@pytest.mark.slow
def test_an_ignored_site_is_noted_and_hides_no_other(project):
    targets = [f"app.py:{name}" for name in ("library_only", "heap_only", "both", "called_back")]
    results = measured("run", *targets, "--ignore", "vendor.cache", cwd=project).by_function
    for name, line in (("library_only", 4), ("heap_only", 6)):
        assert results[name]["verdict"] == "pass"
        assert f"ignored site: vendor/cache.py:{line}" in results[name]["notes"][0]
    for name in ("both", "called_back"):
        finding = only_finding(results[name])
        assert (finding["per_step"], [site["file"] for site in finding["sites"]]) == (4, ["app.py"])


def test_a_tolerated_rate_is_noted_and_one_byte_more_fails(project):
    write(project / "pyproject.toml", "[tool.memleak]\ntolerate = { tensor = 4000 }\n")
    results = measured("run", "app.py:library_only", "app.py:both", cwd=project).by_function
    assert results["library_only"]["verdict"] == "pass"
    assert "4,000 B) per step, which is tolerated" in results["library_only"]["notes"][0]
    assert only_finding(results["both"])["per_step"] == 4004


@pytest.mark.slow
def test_a_buffer_is_named_and_no_other_line_is_blamed(outcome):
    finding = only_finding(outcome.by_function["writes_to_memory"])
    assert finding["retainers"] == ["log -> BytesIO"]
    assert all("log.write" in site["source"] for site in finding["sites"])


@pytest.mark.slow
def test_a_loss_that_is_kept_after_backward_is_called_attached(outcome):
    finding = only_finding(outcome.by_function["attached_losses"])
    assert 1000 < finding["per_step"] < 3000 and "tensor.item()" in finding["hint"]  # two nodes and a tensor
    assert "losses.append" in finding["sites"][0]["source"]
