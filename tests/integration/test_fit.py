"""`memleak fit`, under a limit and on emulated cards."""

import os
import signal
import subprocess
import time
import uuid

import pytest
from support import MEMLEAK, WORKLOADS, measured, memleak, needs_emulator, only_finding, run, survivors, write

MIB = 1024**2
SIZED = WORKLOADS / "sized.py"
SMALL_CARD = ["--gpu", "t4:256MiB", "--headroom", "56MiB", "--values", "none"]


def under_limit(limit, span, function):
    return measured("fit", "--limit", f"peak_bytes={limit}", "--vary", span, f"{SIZED}:{function}")


def on_card(*arguments):
    return memleak("fit", "--json", "-", *SMALL_CARD, *arguments)


def runs_of(result):
    return {row[0]: row[-1] for row in result["tables"][0]["rows"]}


def test_the_answer_under_a_limit_is_that_of_the_arithmetic(tmp_path):
    page, limit = tmp_path / "fit.html", f"peak_bytes={4096 + 4 * 300**2}"
    done = measured("fit", "--html", page, "--limit", limit, "--vary", "n=1..4096", f"{SIZED}:square")
    result = done.result
    assert (done.code, result["metrics"]["largest_fit"], result["emulated"]) == (0, 300, False)
    assert all(peak == 4096 + 4 * n * n for n, peak, *_ in result["tables"][0]["rows"])
    assert runs_of(result)[301] == "over the limit" and result["metrics"]["fit_runs"] <= 6
    assert "largest fit" in done.err and "n=300 fits, and n=301 is over the limit" in done.err
    assert page.read_text().count('class="bar"') >= result["metrics"]["fit_runs"]


@pytest.mark.slow
@needs_emulator
def test_on_each_card_the_answer_runs_and_the_next_value_runs_out_of_memory():
    """The blocks of this model fall differently from one size to the next, so no curve finds its edge."""
    cards = ["--gpu", "t4:2GiB", "--gpu", "H100:3GiB", "--values", "none"]
    done = memleak("fit", "--json", "-", *cards, "--vary", "batch_size=1..512", f"{SIZED}:train")
    assert done.code == 0 and "Measured on an emulated h100 and t4" in done.err
    small, large = done.results
    assert [(one["gpu"], one["emulated"]) for one in done.results] == [("t4", True), ("h100", True)]
    assert [one["metrics"]["room_bytes"] for one in done.results] == [1024 * MIB, 2048 * MIB]
    assert small["breakdown"]["bytes"] == small["metrics"]["peak_bytes"]
    assert small["breakdown"]["categories"]["parameters"] == 4 * (2 * 64 * 8192 + 8192 + 64)
    assert small["metrics"]["headroom_bytes"] == 1024 * MIB
    assert small["metrics"]["largest_fit"] < large["metrics"]["largest_fit"]
    # With nothing of fit's: the plain program, for many more steps, on a card of the size that was left.
    program = f"""if True:
        import sys, torch
        sys.path.append({str(WORKLOADS)!r})
        import sized
        for size in {small["metrics"]["largest_fit"]}, {small["metrics"]["largest_fit"] + 1}:
            step = sized.train("cuda", size)
            for _ in range(30):
                step()
            print("ran", flush=True)
            del step
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
    """
    plain = memleak("emulate", "--gpu", "t4:1GiB", "--values", "none", MEMLEAK[0], "-c", program)
    assert plain.out == "ran\n" and "torch.OutOfMemoryError" in plain.err


@pytest.mark.slow
def test_a_range_in_which_nothing_fits_is_a_finding():
    done = under_limit("8KiB", "n=100..200", "square")
    assert done.code == 1 and "largest_fit" not in done.result["metrics"]
    assert only_finding(done.result)["message"].startswith("Nothing in the range fits: even n=100 is over")


@pytest.mark.slow
def test_a_value_that_fails_for_another_reason_gives_no_answer():
    done = under_limit("1MiB", "n=1..99", "short_table")
    result = done.result
    assert (done.code, result["verdict"]) == (3, "error") and "largest_fit" not in result["metrics"]
    assert result["reason"].startswith("n=16 failed") and "IndexError" in result["reason"]
    assert "table[n]" in result["traceback"] and result["notes"][0].startswith(
        "n=1 fits, but the largest value"
    )


@pytest.mark.slow
def test_a_target_without_the_parameter_is_refused():
    done = under_limit("1MiB", "batchsize=1..9", "train")
    assert done.code == 2 and "has no parameter 'batchsize' to vary. Did you mean 'batch_size'?" in done.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--remedies", "--limit", "peak_bytes=1", f"{SIZED}:train"], "so it needs --gpu CARD"),
        (["--vary", "n=1..9", "--vary", "m=1,2", SIZED, "--batch={n}"], "has {m} in it"),
        (["--vary", "n=1..9", SIZED], "Nothing says where n goes"),
        (["--vary", "n=1..9", SIZED, "--batch={m}"], "has {n} in it"),
        (["--vary", "n=1..9", f"{SIZED}:square", "--gpu", "t4"], "options go before"),
        (["--vary", "n=1..9", "--device", "cpu", f"{SIZED}:square"], "fit needs a limit"),
        (["--vary", "n=1..9", "--gpu", "t4:1GiB", f"{SIZED}:square"], "Give a smaller --headroom"),
        (["--vary", "n=1..9", "--gpu", "t4", "--gpu", "t5", f"{SIZED}:square"], "unknown card 't5'"),
        (["--vary", "n=1..9", "--headroom", "lots", f"{SIZED}:square"], "Bad headroom"),
        (["--vary", "n=1..9", "train.ipynb", "{n}"], "is a notebook"),
    ],
)
def test_bad_usage_names_its_cause(arguments, cause):
    done = memleak("fit", *arguments)
    assert done.code == 2 and cause in done.err and len(done.err.splitlines()) == 1


@pytest.mark.slow
def test_without_a_card_or_a_limit_there_is_nothing_to_fit_into():
    done = memleak("fit", "--vary", "n=1..9", f"{SIZED}:square", env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.code == 2 and "nothing to fit into" in done.err and "--gpu CARD" in done.err


@pytest.mark.slow
def test_a_range_that_fits_whole_says_so():
    done = under_limit("1MiB", "n=1..9", "square")
    assert (done.code, done.result["metrics"]["largest_fit"]) == (0, 9)
    assert "The whole range fits, up to n=9" in done.err and "all of the loop had run" in done.err


@pytest.mark.slow
def test_a_leak_fails_with_the_step_that_breaks_the_limit():
    done = under_limit("1MiB", "n=1..9", "leaky")
    finding = only_finding(done.result)
    assert (done.code, finding["kind"], finding["per_step"]) == (1, "growth", 9 * 1024)
    assert finding["steps_until_full"] == 1024 // 9 + 1 and "largest_fit" not in done.result["metrics"]


@pytest.mark.slow
def test_a_limit_on_what_was_not_measured_is_no_pass():
    done = measured("fit", "--limit", "reserved_bytes=1GiB", "--vary", "n=1..9", f"{SIZED}:square")
    assert (done.code, done.result["verdict"]) == (3, "inconclusive")
    assert "no such metric was measured" in done.result["reason"]


@pytest.mark.slow
@needs_emulator
def test_a_script_gets_the_answer_of_its_workload():
    script = on_card("--vary", "n=1..512", SIZED, "--batch={n}")
    workload = on_card("--vary", "batch_size=1..512", f"{SIZED}:train")
    assert script.code == 0 and script.result["counted"]
    answer = script.result["metrics"]["largest_fit"]
    assert answer == workload.result["metrics"]["largest_fit"]
    assert runs_of(script.result)[answer + 1] == "out of memory"


@pytest.mark.slow
@needs_emulator
def test_an_error_that_the_program_catches_still_counts():
    result = on_card("--vary", "n=1..99", f"{SIZED}:skips_batches").result
    assert result["metrics"]["largest_fit"] == 10 and runs_of(result)[11] == "out of memory"


@pytest.mark.slow
@needs_emulator
def test_nothing_fits_on_a_card():
    done = on_card("--vary", "n=9000..9999", f"{SIZED}:square")
    assert done.code == 1 and done.result["device"] == "cuda:0"
    # The matrix takes 155 pages of 2 MiB, the small tensor one, and the headroom 28.
    assert done.result["metrics"]["needed_bytes"] == 2 * MIB * (155 + 1 + 28)
    assert "even n=9000 runs out of memory. It needs 368 MiB" in only_finding(done.result)["message"]


@pytest.mark.slow
@needs_emulator
@pytest.mark.parametrize(
    ("function", "cause"),
    [("host_only", "never used the GPU"), ("host_is_full", "not because the card was full")],
)
def test_the_host_says_nothing_about_a_card(function, cause):
    done = on_card("--vary", "n=1..9", f"{SIZED}:{function}")
    assert done.code == 3 and cause in done.result["reason"]


@pytest.mark.slow
@needs_emulator
def test_the_fullest_rank_decides():
    done = on_card("--ranks", "2", "--vary", "n=1..99", f"{SIZED}:second_rank_needs_more")
    assert done.result["metrics"]["largest_fit"] == 200 // 40


@pytest.mark.slow
@needs_emulator
@pytest.mark.parametrize(("headroom", "answer"), [([], 12), (["--headroom", "56MiB"], 10)])
def test_the_way_of_a_real_card(headroom, answer):
    """Without this variable, memleak takes the emulated card for the machine's own."""
    as_real = [*MEMLEAK, "emulate", "--gpu", "t4:256MiB", "env", "-u", "MEMLEAK_EMULATOR_CHOICE", *MEMLEAK]
    done = run([*as_real, "fit", "--json", "-", *headroom, "--vary", "n=1..99", f"{SIZED}:skips_batches"])
    assert done.result["metrics"]["largest_fit"] == answer and "caught the error" in done.result["notes"][0]


@pytest.mark.slow
def test_an_interrupt_ends_the_search_and_its_script(tmp_path):
    script = write(tmp_path / "waits.py", "import time\nopen('started', 'w')\ntime.sleep(600)")
    marker = str(uuid.uuid4())
    command = [*MEMLEAK, "fit", "--limit", "peak_bytes=1", "--vary", "n=1..9", script, "{n}"]
    environment = os.environ | {"MEMLEAK_TEST_MARKER": marker}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as fit:
        while not (tmp_path / "started").exists() and fit.poll() is None:
            time.sleep(0.05)
        fit.send_signal(signal.SIGINT)
        output, _ = fit.communicate(timeout=60)
    assert fit.returncode == 3 and "because memleak was interrupted" in output
    assert not survivors(marker)
