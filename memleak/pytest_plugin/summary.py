"""The end of a pytest run: report files, the baseline and the summary table. Under xdist, no torch here."""

import io
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from memleak.emulator.launch import emulated_card, ranks_in_job
from memleak.gate.baselines import entry_of, kind_of_result, load_baseline, update_baseline
from memleak.model.documents import from_plain, to_plain
from memleak.model.environment import describe_environment, torch_version
from memleak.model.results import UNDECIDED, Report, Result, decide
from memleak.pytest_plugin import PROTECTION
from memleak.pytest_plugin.suite import suite_of
from memleak.render import terminal, write_reports
from memleak.system.errors import UsageError
from memleak.system.text import printable, without_commands


def _report_of(reported: dict[str, list[Any]]) -> Report:
    results = [from_plain(Result, plain) for test in sorted(reported) for plain in reported[test]]
    return Report(describe_environment(), results)


def _no_longer_measured(path: Path | None, unmeasured: set[str]) -> list[tuple[str, str]]:
    """Return the entries of these tests, by key and kind. A fixture's keys end in a number."""
    workloads = load_baseline(path, None).workloads if path else {}
    lost = (key for key in workloads if re.sub(r" #\d+$", "", key) in unmeasured)
    return [
        (key, kind) for key in lost for kind, entry in workloads[key].items() if entry.gpu == emulated_card()
    ]


def write_files(session: pytest.Session, reported: dict[str, list[Any]], unmeasured: set[str]) -> None:
    """The tests that a baseline has, and that ran `unmeasured`, are added to those `reported`."""
    suite = suite_of(session.config)
    lost = _no_longer_measured(suite.baseline, unmeasured)
    for key, _ in lost if suite.comparison else ():
        problem = "It is in the baseline, but was not measured. Its marker may have been removed."
        doubt = f"{problem} If that is intended, drop it with --memleak-update."
        reported[key] = [to_plain(decide(Result(key, UNDECIDED), doubt=doubt))]
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
    report = _report_of(reported)
    if protection := session.config.pluginmanager.get_plugin(PROTECTION):
        report.results[:] = [replace(one, set_aside=protection.undone.set_aside) for one in report.results]
    try:
        write_reports(report, suite.reports)
        if suite.baseline and not suite.comparison:
            passed = (result for result in report.results if result.ok)
            ranks = ranks_in_job()
            entries = {(r.name, kind_of_result(r)): entry_of(r, ranks, torch_version()) for r in passed}
            update_baseline(suite.baseline, entries, lost)
    except UsageError as error:
        sys.stderr.write(f"\nmemleak: {error}\n")
        session.exitstatus = pytest.ExitCode.USAGE_ERROR


def show_summary(reporter: Any, reported: dict[str, list[Any]]) -> None:
    report, table = _report_of(reported), io.StringIO()
    terminal.summary(report, table)
    reporter.section("memleak")
    reporter.write(table.getvalue())
    for result in report.results:
        # A failing test shows its own diagnosis. These would otherwise go unseen.
        remarks = result.notes if result.baseline and result.ok else []
        for remark in [result.reason] if result.verdict == "inconclusive" else remarks:
            reporter.line(without_commands(printable(f"{result.name}: {remark}")))
