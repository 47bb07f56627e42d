"""An answer of `memleak fit` holds for the whole job, or says what it has not seen."""

import re
import sys

import pytest
from support import WORKLOADS, memleak, needs_emulator, only_finding, write

pytestmark = [pytest.mark.slow, needs_emulator]
MIB, GIB = 1024**2, 1024**3
JOBS = WORKLOADS / "whole_jobs.py"
CARD = ["--gpu", "t4:256MiB", "--headroom", "56MiB", "--values", "none"]


@pytest.fixture
def fit(tmp_path):
    def fit(job, n, *options, card=CARD):
        vary, value = (["--vary", f"n={n}"], "{n}") if isinstance(n, str) else ([], n)
        return memleak(
            "fit", "--json", "-", "--no-remedies", *card, *options, *vary, JOBS, job, value, cwd=tmp_path
        )

    return fit


def runs_in(room, job, n):
    done = memleak("emulate", "--gpu", f"t4:{room}", "--values", "none", sys.executable, JOBS, job, n)
    assert done.code == 0 or "OutOfMemoryError" in done.err, done.err
    return done.code == 0


@pytest.mark.parametrize("job", ["evaluates_first", "late_second_optimizer"])
def test_an_optimizer_that_steps_late_is_waited_for(fit, job):
    result = fit(job, 1).result
    assert (
        only_finding(result)["metric"] == "needed_bytes" and result["metrics"]["needed_bytes"] > 4 * 64 * MIB
    )


@pytest.mark.parametrize("job", ["decodes_after_its_loop", "decodes_by_hand", "generates"])
def test_the_answer_runs_to_its_end_and_the_next_value_does_not(fit, job):
    result = fit(job, "1..256").result
    answer, room = result["metrics"]["largest_fit"], result["metrics"]["room_bytes"]
    assert result["verdict"] == "pass" and "covers the whole job" in result["notes"][1]
    assert runs_in(room, job, answer) and not runs_in(room, job, answer + 1)


@pytest.mark.parametrize("tokens", [20, 100])
def test_the_cache_of_a_short_generation_is_no_leak_under_watch_either(tokens):
    result = memleak(
        "watch", "--json", "-", "--gpu", "t4", "--values", "none", JOBS, "generates", 8, tokens
    ).result
    assert not result["findings"] and any("when that call returned" in note for note in result["notes"])


def test_a_validation_is_waited_for(fit):
    result = fit("validates_late", "1..16", "--max-time", 30).result
    assert (result["verdict"], result["metrics"]["largest_fit"]) == ("pass", 5)
    assert "n=6 runs out of memory in step 201" in result["notes"][0]


@pytest.mark.parametrize(
    ("job", "unseen", "source"),
    [
        ("validates_very_late", "the validation at", "report(n)"),
        ("validates_on_one_line", "the validation at", "report(n)"),
        ("unfreezes_very_late", "the unfreezing at", "requires_grad = True"),
        ("ends_slowly", "the end of the call at", ""),
    ],
)
def test_what_is_unseen_when_the_time_is_up_is_named(fit, job, unseen, source):
    done = fit(job, 1, "--max-time", 2)
    assert (done.code, done.result["verdict"]) == (3, "inconclusive")
    place = re.search(rf"{unseen} \S*whole_jobs.py:(\d+)", done.result["reason"])
    assert place and source in JOBS.read_text().splitlines()[int(place[1]) - 1], done.result["reason"]


def test_a_trainer_is_hurried_on_to_its_validation_and_its_end(fit):
    done = fit("trainer_validates_late", 64, "--max-time", 20, "--show-output")
    assert done.code == 1 and "the script has reached its end" in done.err
    assert done.result["breakdown"]["bytes"] > 64 * 64 * 32_768 * 4  # the validation's logits
    assert "run early" in done.err and "checkpoint" not in str(done.result["findings"])


def test_lightning_validates_before_it_is_stopped(fit):
    pytest.importorskip("lightning")
    assert (
        fit("lightning_validates_seldom", 1, "--max-time", 10).result["metrics"]["needed_bytes"] > 300 * MIB
    )


def test_an_outer_loop_is_left_to_go_round(fit):
    assert "in step 2,001" in only_finding(fit("has_a_larger_stage", 1, "--max-time", 30).result)["message"]


def test_a_value_that_has_stopped_having_an_effect_is_no_answer(fit):
    result = fit("small_sample", "1..4096").result
    assert result["verdict"] == "inconclusive" and "largest_fit" not in result["metrics"]
    assert "n has no effect there" in result["reason"]
    assert fit("small_sample", "1..32").result["verdict"] == "pass"


@pytest.mark.parametrize("job", ["selects_by_value", "skips_an_expert"])
def test_memory_that_an_unknown_value_decided_is_no_pass(fit, job):
    result = fit(job, 8).result
    assert result["verdict"] == "inconclusive" and "decided what to allocate" in result["reason"]


def test_a_leak_fails_with_its_holder_and_the_step_that_fills_the_card(fit):
    result = fit("leaks", 20).result
    finding = only_finding(result)
    assert (finding["kind"], finding["per_step"]) == ("growth", 20 * MIB) and "kept" in finding["retainers"][
        0
    ]
    assert finding["steps_until_full"] == 10 and "fills the card in step 10" in result["notes"][0]
    assert "needed_bytes" not in result["metrics"]


def test_a_diagnosis_leaves_the_traced_loop_its_own_peak(tmp_path):
    script = """
        import torch

        def main():
            layer, window = torch.nn.Identity(), []
            for step in range(100):
                batch = layer(torch.empty(2**25, dtype=torch.uint8, device="cuda"))
                window += [torch.empty(8, device="cuda")] * (step < 20)

        main()
    """
    result = memleak("fit", "--json", "-", *CARD, write(tmp_path / "job.py", script)).result
    assert result["metrics"]["peak_bytes"] // MIB == 64


def test_the_needed_card_is_enough_and_little_more(fit):
    done = fit("evaluates_first", 1)
    room = done.result["metrics"]["needed_bytes"] - done.result["metrics"]["headroom_bytes"]
    assert runs_in(room, "evaluates_first", 1) and not runs_in(int(0.98 * room), "evaluates_first", 1)
    assert "smallest known card that holds it is the t4, with 14.56 GiB" in done.err


def test_a_card_that_cannot_grow_still_gives_the_need():
    options = [*CARD, "--no-remedies", "--json", "-", JOBS, "evaluates_first", 1]
    result = memleak("fit", *options, env={"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:21"}).result
    assert result["verdict"] == "fail" and result["metrics"]["needed_bytes"] > 4 * 64 * MIB


def test_compiled_code_runs_under_the_tracing_of_lines(fit):
    assert fit("compiled", 8, "--max-time", 10).result["verdict"] == "pass"


@pytest.mark.parametrize("ranks", [["--world-size", 8], ["--ranks", 2]])
def test_each_communicator_is_left_room(fit, ranks):
    result = fit("data_parallel", 1, "--max-time", 10, *ranks, card=["--gpu", "t4"]).result
    assert (result["verdict"], result["metrics"]["headroom_bytes"]) == ("pass", 3 * GIB), result["reason"]
    assert 3 * GIB < result["metrics"]["needed_bytes"] < 3 * GIB + 64 * MIB


def test_a_refused_workspace_is_no_edge(tmp_path):
    script = """
        import torch
        conv, x = torch.nn.Conv2d(64, 64, 3, padding=1).cuda(), torch.ones(8, 64, 128, 128, device="cuda")
        torch.cuda.empty_cache()
        spare = torch.cuda.mem_get_info()[0] - x.nbytes - 2**21
        filler = torch.empty(spare, dtype=torch.uint8, device="cuda")
        with torch.no_grad():
            conv(x)
        assert torch.cuda.memory_stats()["num_ooms"]
    """
    done = memleak(
        "fit", "--json", "-", "--gpu", "a100-40gb", "--values", "none", write(tmp_path / "job.py", script)
    )
    assert done.result["verdict"] == "pass", done.err


def test_the_last_range_is_searched_for_each_combination_of_the_other_knobs(tmp_path):
    script = """
        import sys, torch
        dtype, length, n = getattr(torch, sys.argv[1]), *map(int, sys.argv[2:])
        torch.empty(n, length, 2**19, dtype=dtype, device="cuda")
    """
    knobs = ["--vary", "dtype=float16,float32", "--vary", "length=5..10:5", "--vary", "n=1..99"]
    target = [write(tmp_path / "job.py", script), "{dtype}", "{length}", "{n}"]
    done = memleak("fit", "--json", "-", "--html", tmp_path / "fit.html", *CARD, *knobs, *target)
    answers = {tuple(one["choices"].values()): one["metrics"]["largest_fit"] for one in done.results}
    assert answers == {("float16", 5): 40, ("float16", 10): 20, ("float32", 5): 20, ("float32", 10): 10}
    assert (tmp_path / "fit.html").read_text().count("<figcaption>Largest fit") == 1


@pytest.mark.parametrize("starts_cuda", [False, True])
def test_runs_share_the_imports_that_leave_cuda_usable(tmp_path, starts_cuda):
    package = f"import os, torch\nPID = os.getpid()\n{'torch.cuda.init()' * starts_cuda}"
    write(tmp_path / "installed" / "package.py", package)
    script = """
        import os, package, torch
        torch.ones(1, device="cuda")
        print("shared:", package.PID != os.getpid())
    """
    options = ["--show-output", *CARD, write(tmp_path / "job.py", script)]
    done = memleak("fit", *options, env={"PYTHONPATH": str(tmp_path / "installed")})
    assert done.code == 0 and f"shared: {not starts_cuda}" in done.err, done.err
