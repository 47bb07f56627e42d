"""The words and numbers that every format shares. All text from users passes through `printable`."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from memleak.model.breakdown import CATEGORY_METRICS
from memleak.model.results import HOLDERS, Coverage, Report, Result
from memleak.model.units import format_bytes, format_exact_bytes, format_metric
from memleak.system.text import printable

T = TypeVar("T")
Tone = Literal["good", "caught", "bad", "unsure", "quiet"]
MOST_ROWS = 10
TO_ACCEPT = "If the rise is intended, accept it with:"


@dataclass(frozen=True)
class Status:
    """A verdict together with whether it was the one asked for."""

    label: str
    tone: Tone
    counted_as: str


FAILED = Status("FAIL", "bad", "failed")
MISSED = Status("MISSED", "bad", "missed an expected finding")
ERROR = Status("ERROR", "bad", "ended in an error")
INCONCLUSIVE = Status("INCONCLUSIVE", "unsure", "inconclusive")
CAUGHT = Status("CAUGHT", "caught", "caught as expected")
PASSED = Status("PASS", "good", "passed")
SKIPPED = Status("SKIPPED", "quiet", "skipped")
LISTED = Status("INFO", "quiet", "listed")  # nothing was judged
_WORST_FIRST = (FAILED, MISSED, ERROR, INCONCLUSIVE, CAUGHT, PASSED, LISTED, SKIPPED)


def printable_lines(text: str) -> list[str]:
    """As `printable`, for text that is meant to have several lines."""
    return [printable(line.expandtabs(4)) for line in re.split(r"\r?\n", text.rstrip("\r\n"))]


def status_of(result: Result) -> Status:
    if result.verdict == "fail":
        return CAUGHT if result.ok else FAILED
    if result.verdict == "pass":
        is_list = result.name == HOLDERS and not result.steps
        return LISTED if is_list else PASSED if result.ok else MISSED
    return {"error": ERROR, "inconclusive": INCONCLUSIVE, "skipped": SKIPPED}[result.verdict]


def worst_first(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=lambda result: _WORST_FIRST.index(status_of(result)))


def tally(results: Sequence[Result]) -> list[tuple[Status, str]]:
    """Count the results by status, worst first, as phrases such as `5 caught as expected`."""
    counts = Counter(map(status_of, results))
    phrases = [(each, f"{counts[each]:,} {each.counted_as}") for each in _WORST_FIRST if counts[each]]
    return phrases or [(SKIPPED, "No results")]


def title_of(result: Result) -> str:
    return printable(result.name) + ("" if result.rank is None else f" (rank {result.rank})")


def device_of(result: Result) -> str:
    """Name the device. A star marks the fallback probe, which `caveats` explains."""
    device = printable(result.device or "")
    if result.probe == "sim" and not device.startswith("sim"):
        return f"{device} (sim)".strip()
    if result.emulated and device.startswith("cuda"):
        return f"{device} (emulated {printable(result.gpu or 'GPU')})"
    return f"{device}*" if result.probe == "python" else device


def caveats(results: Sequence[Result]) -> list[str]:
    """Explain the device labels that qualify a measurement, and how far its passes go."""
    found = []
    if cards := sorted({printable(result.gpu or "GPU") for result in results if result.emulated}):
        found.append(f"Measured on an emulated {' and '.join(cards)}: torch's CUDA allocator, with no GPU.")
    if any(result.values == "unknown-read" for result in results):
        found.append("A value that the emulator had not computed was read. A note gives the line.")
    if any(result.probe == "sim" or (result.device or "").startswith("sim") for result in results):
        found.append("sim is a simulated device with exact byte counts, not a GPU.")
    if any(result.probe == "python" for result in results):
        found.append("* Counted by the python fallback probe, which misses temporaries in kernels.")
    for folder in dict.fromkeys(filter(None, (result.set_aside for result in results))):
        found.append(set_aside_in(folder))
    passes = [result.coverage for result in results if result.verdict == "pass" and result.coverage]
    return [*found, _describe_coverage(passes)] if passes else found


def update_commands(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(printable(one.update_command) for one in results if one.update_command))


def set_aside_in(folder: str) -> str:
    return (
        f"The program's checkpoints were moved to {printable(folder)}, so that no real run resumes from them."
    )


def _describe_coverage(passes: Sequence[Coverage]) -> str:
    """Say what the passes covered at the least."""
    least = min(passes, key=lambda one: one.steps)
    processes = f"{least.processes:,} process{'es' * (least.processes > 1)}"
    extent = f"{least.steps:,} steps, {least.seconds:,.{2 if least.seconds < 10 else 0}f} s and {processes}"
    rates = []
    for name, subject in {
        "tensor": "tensors",
        "python": "Python objects",
        "native": "the native heap",
        "resident": "resident memory",
    }.items():
        if rate := max(one.smallest_rates.get(name, 0) for one in passes):
            rates.append(f"{format_bytes(math.ceil(rate))} in {subject}")
    opening = "The pass covers" if len(passes) == 1 else "The shortest pass covers"
    return f"{opening} {extent}. Growth per step is under {', '.join(rates)}."


def first_rows(rows: Sequence[T]) -> tuple[Sequence[T], str]:
    """Return the rows worth showing, and a phrase that counts the rest."""
    hidden = len(rows) - MOST_ROWS
    return rows[:MOST_ROWS], f"and {hidden:,} more" if hidden > 0 else ""


def short_path(file: str) -> str:
    """Write a path relative to the working folder when it lies below it."""
    try:
        folder = os.path.join(os.getcwd(), "")
    except OSError:  # the working folder was deleted
        return printable(file)
    return printable(file if folder == os.sep else file.removeprefix(folder))


def metric_label(name: str) -> str:
    """Sizes carry their unit, so `step_peak_bytes` reads `step peak`. Other names stay as recorded."""
    if name == "tensor_bytes":  # it always stands beside "wasted"
        return "used"
    if name in CATEGORY_METRICS:
        return CATEGORY_METRICS[name]
    return printable(name.removesuffix("_bytes").replace("_", " ") if name.endswith("_bytes") else name)


def metric_value(name: str, value: float, *, exact: bool = False) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    if name.endswith("_bytes"):
        return format_exact_bytes(value) if exact else format_metric(name, value)
    return f"{value:,.0f}" if value == int(value) and abs(value) < 1e15 else format_metric(name, value)


def metric_change(result: Result, name: str) -> str:
    """Say how a metric differs from the baseline, or nothing if either lacks it."""
    before, now = result.baseline.get(name, math.nan), result.metrics.get(name, math.nan)
    if not math.isfinite(now - before):
        return ""
    if now == before:
        return "same"
    if before > 0 and abs(now - before) / before >= 0.001:
        return f"{(now - before) / before:+,.1%}"
    return ("+" if now > before else "-") + metric_value(name, abs(now - before))


def split_variant(name: str) -> tuple[str, str]:
    """Split `workload:variant`. A colon in a path or in a pytest node id starts no variant."""
    found = re.fullmatch(r"(.*[^:]):([^:\]/\\]+)", name, re.DOTALL)
    return (printable(found[1]), printable(found[2])) if found else (printable(name), "")


def environment_of(report: Report) -> dict[str, str]:
    return {printable(name): printable(value) for name, value in report.environment.items()}
