"""Asks each rival about one step function. Runs in the rivals' environment, so imports are local."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

Step = Callable[[], object]
Answer = dict[str, Any]


def repeat(step: Step, times: int) -> None:
    for _ in range(times):
        step()


def ask_psleak(step: Step, folder: Path, *, settle: int = 0, **options: Any) -> Answer:
    import psleak

    # Its garbage check looks at the very first call, which `warmup_times` does not cover.
    repeat(step, settle)
    try:
        psleak.MemoryLeakTestCase().execute(step, **options)
    except psleak.Error as error:
        return {"verdict": "fail", "detail": f"{type(error).__name__}: {error}"}
    return {"verdict": "pass"}


def ask_leak_hunter(step: Step, folder: Path, **options: Any) -> Answer:
    import leak_hunter

    report = leak_hunter.measure_growth(step, **options)
    return {"verdict": "fail" if report.leaked else "pass", "detail": report.format()}


def ask_pytest_memray(
    step: Step, folder: Path, *, settle: int, loops: int, limit: str, marker: str = "limit_leaks"
) -> Answer:
    import memray
    import pytest

    reports: list[pytest.TestReport] = []

    class Bridge:
        @pytest.fixture
        def body(self) -> Step:
            # The marker traces only the test's body, so set-up and warm-up are not charged as leaks.
            repeat(step, settle)

            def loop() -> None:
                repeat(step, loops)
                gc.collect()  # as the other rivals do; garbage that is yet to be collected counts otherwise

            return loop

        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            reports.append(report)

    test, captures = folder / "test_case.py", folder / "captures"
    test.write_text(f"import pytest\n@pytest.mark.{marker}({limit!r})\ndef test_case(body):\n    body()\n")
    # The summary is a report of peaks, which costs time and has no part in the verdict.
    flags = ["--memray", "--hide-memray-summary", f"--memray-bin-path={captures}", f"--rootdir={folder}"]
    if marker == "limit_memory":  # or a new arena of Python's allocator would add 1 MiB to the peak
        flags.append("--trace-python-allocators")
    code = pytest.main([str(test), "-p", "pytest_memray.plugin", *flags], plugins=[Bridge()])
    failed = [report for report in reports if report.failed]
    section = {"limit_leaks": "memray-leaked-memory", "limit_memory": "memray-max-memory"}[marker]
    flagged = any(title == section for report in failed for title, _ in report.sections)
    detail = failed[0].longreprtext if failed else ""
    if code != pytest.ExitCode.OK and not flagged:
        return {"verdict": "error", "detail": detail or f"pytest ended with {code!r}"}
    answer = {"verdict": "fail" if flagged else "pass", "detail": detail}
    # The marker compares this figure with its limit, so one capture can be scored at any limit.
    (capture,) = captures.glob("*.bin")
    reader = memray.FileReader(capture)
    if marker == "limit_memory":
        return {**answer, "peak_bytes": reader.metadata.peak_memory}
    records = reader.get_leaked_allocation_records(merge_threads=True)
    return {**answer, "largest_stack_bytes": max((record.size for record in records), default=0)}


# For each tool: the module that the parent imports before it forks, and the adapter.
ADAPTERS: dict[str, tuple[str, Callable[..., Answer]]] = {
    "psleak": ("psleak", ask_psleak),
    "python-leak-hunter": ("leak_hunter", ask_leak_hunter),
    "pytest-memray": ("pytest_memray.plugin", ask_pytest_memray),
}
