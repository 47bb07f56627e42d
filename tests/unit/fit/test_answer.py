"""What `fit` says of made-up runs."""

import pytest

from memleak.agent.steps.loading import arguments_for
from memleak.analysis.ranks import Outcome
from memleak.capture.card_states import CardState
from memleak.capture.records import Cause, Ending
from memleak.fit.answer import answer_of
from memleak.fit.span import parse_span
from memleak.fit.trials import judge_trial
from memleak.model.results import Result, Series, exit_code
from memleak.system.errors import UsageError

SPAN, CARD = parse_span("n=1..99"), CardState(0, room=1000)


def ran(value, peak, *, device="cuda:0", blind_spots=(), limits=None, series=()):
    result = Result("w", "inconclusive", device=device, metrics={"peak_bytes": peak}, series=list(series))
    outcome = Outcome(result, Ending(Cause.ITSELF), blind_spots=list(blind_spots))
    return judge_trial(value, [outcome], [result], [CARD], limits or {})


def raised(value, line, *refusals):
    traceback = f"Traceback (most recent call last):\n{line}"
    result = Result("w", "error", reason=f"The workload raised {line}.", traceback=traceback)
    return judge_trial(value, [Outcome(result, Ending(Cause.ITSELF), 1.0)], [result], [CARD, *refusals], {})


def answer(*trials):
    return answer_of("w", SPAN, trials, None, 0)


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
    def finding(requested):
        result = answer(raised(1, "torch.OutOfMemoryError: full", CardState(0, 1000, requested, 600, 300)))
        assert exit_code([result]) == 1 and "largest_fit" not in result.metrics
        return result.findings[0]

    assert finding(200).message.startswith("Nothing in the range fits: even n=1 runs out of memory")
    assert "expandable_segments" in finding(200).hint and finding(500).hint is None


@pytest.mark.parametrize(
    "unseen", [{"device": "cpu"}, {"blind_spots": ["Caching is off."]}, {"limits": {"file_bytes": 1}}]
)
def test_what_was_not_measured_is_no_fit(unseen):
    result = answer(ran(1, 500, **unseen))
    assert result.verdict == "inconclusive" and "largest_fit" not in result.metrics


def test_a_value_that_changes_nothing_is_pointed_out():
    assert "may have no effect" in answer(ran(1, 500), ran(99, 500)).notes[1]
    assert not any("no effect" in note for note in answer(ran(1, 500), ran(99, 501)).notes)


def test_an_answer_that_a_leak_would_undo_is_qualified_at_once():
    def notes(*sizes):
        return answer(ran(99, 500, series=[Series("tensor", "cuda:0", "bytes", [0, 1, 2], sizes)])).notes

    assert notes(100, 200, 300)[1].startswith("That holds only for the 2 steps")
    assert not any("holds only" in note for note in notes(100, 200, 200))


def test_a_workload_must_take_the_varied_argument():
    offered = {"device": "cpu"}
    assert arguments_for(lambda device, n: 0, "w", offered, {"n": 3}) == {"device": "cpu", "n": 3}
    assert arguments_for(lambda **options: 0, "w", offered, {"n": 3}) == {"n": 3}
    with pytest.raises(UsageError, match=r"no parameter 'n' to vary\. Add n to its parameters"):
        arguments_for(lambda device: 0, "w", offered, {"n": 3})
    with pytest.raises(UsageError, match="'device' cannot be varied"):
        arguments_for(lambda device: 0, "w", offered, {"device": 3})
