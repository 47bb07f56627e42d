"""What `fit` says of made-up runs."""

import pytest

from memleak.agent.steps.loading import arguments_for
from memleak.analysis.ranks import Outcome
from memleak.capture.fit_runs import Account, Length, Refusal
from memleak.capture.records import Cause, Ending
from memleak.fit.answer import result_of
from memleak.fit.knobs import parse_knobs
from memleak.fit.questions import Answer, largest_fit
from memleak.fit.trials import Run, judge_trial
from memleak.model.results import Result, exit_code
from memleak.system.errors import UsageError

SPAN = parse_knobs(["n=1..99"]).span


def ran(value, peak, *, device="cuda:0", blind_spots=(), limits=None, length=Length.SHORT, **account):
    result = Result("w", "inconclusive", device=device, metrics={"peak_bytes": peak})
    outcome = Outcome(result, Ending(Cause.ITSELF), blind_spots=list(blind_spots))
    return judge_trial(
        Run(value=value, length=length), [outcome], [result], [Account(1000, **account)], limits or {}
    )


def raised(value, line, refusal=None, length=Length.SHORT, expandable_setting="A=expandable_segments:True"):
    traceback = f"Traceback (most recent call last):\n{line}"
    result = Result("w", "error", reason=f"The workload raised {line}.", traceback=traceback)
    outcome, account = Outcome(result, Ending(Cause.ITSELF), 1.0), Account(1000, refusal)
    account.expandable_setting = expandable_setting
    return judge_trial(Run(value=value, length=length), [outcome], [result], [account], {})


def answer(*trials):
    best = None if trials[-1].is_final else largest_fit(trials)
    return result_of("w", SPAN, Answer(list(trials), best or trials[-1]))


@pytest.mark.parametrize(
    "line",
    [
        "torch.OutOfMemoryError: CUDA out of memory.",
        "torch.AcceleratorError: CUDA error: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_each_way_in_which_a_card_is_full_marks_the_edge(line):
    result = answer(ran(1, 500), raised(2, line))
    assert (result.verdict, result.metrics["largest_fit"], result.traceback) == ("pass", 1, None)


@pytest.mark.parametrize("line", ["MemoryError", "RuntimeError: DefaultCPUAllocator: can't allocate memory"])
def test_any_other_failure_gives_no_answer(line):
    result = answer(ran(1, 500), raised(2, line))
    assert exit_code([result]) == 3 and "largest_fit" not in result.metrics
    assert result.reason == f"n=2 failed, and not because the card was full. The workload raised {line}."


def test_nothing_fits_and_fragmentation_is_named_only_if_it_is_the_cause():
    def finding(requested, **options):
        result = answer(raised(1, "torch.OutOfMemoryError: full", Refusal(0, requested, 600, 300), **options))
        assert exit_code([result]) == 1 and "largest_fit" not in result.metrics
        return result.findings[0]

    assert finding(200).message.startswith("Nothing in the range fits: even n=1 runs out of memory")
    assert "expandable_segments" in finding(200).hint and finding(500).hint is None
    assert finding(200, expandable_setting=None).hint is None


@pytest.mark.parametrize(
    "unseen", [{"device": "cpu"}, {"blind_spots": ["Caching is off."]}, {"limits": {"file_bytes": 1}}]
)
def test_what_was_not_measured_is_no_fit(unseen):
    result = answer(ran(1, 500, **unseen))
    assert result.verdict == "inconclusive" and "largest_fit" not in result.metrics


def test_a_long_run_overrules_the_short_ones_from_its_value_up():
    full = raised(5, "torch.OutOfMemoryError: full", length=Length.LONG)
    result = answer(ran(1, 100), ran(5, 500), ran(9, 900), full, ran(4, 990, length=Length.LONG))
    assert result.metrics["largest_fit"] == 4 and [row[0] for row in result.tables[0].rows] == [5, 4, 1]


@pytest.mark.parametrize("gap", [{"unseen": ["the save at a.py:3"]}, {"unknown_shapes": ["a.py:3"]}])
def test_a_known_gap_is_no_pass_but_keeps_the_value_so_far(gap):
    result = answer(ran(99, 500, **gap))
    assert (result.verdict, result.metrics["largest_fit"]) == (
        "inconclusive",
        99,
    ) and "a.py:3" in result.reason


def test_a_workload_must_take_the_varied_argument():
    offered = {"device": "cpu"}
    assert arguments_for(lambda device, n: 0, "w", offered, {"n": 3}) == {"device": "cpu", "n": 3}
    assert arguments_for(lambda **options: 0, "w", offered, {"n": 3}) == {"n": 3}
    with pytest.raises(UsageError, match=r"no parameter 'n' to vary\. Add n to its parameters"):
        arguments_for(lambda device: 0, "w", offered, {"n": 3})
    with pytest.raises(UsageError, match="'device' cannot be varied"):
        arguments_for(lambda device: 0, "w", offered, {"device": 3})
