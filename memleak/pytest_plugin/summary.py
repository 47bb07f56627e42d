"""The end of a pytest run: report files, the baseline and the summary table. Under xdist, no torch here."""

import io
import sys
from dataclasses import replace
from typing import Any

import pytest

from memleak.emulator.launch import ranks_in_job
from memleak.gate.baselines import entry_of, kind_of_result, update_baseline
from memleak.model.documents import from_plain
from memleak.model.environment import describe_environment, torch_version
from memleak.model.results import Report, Result
from memleak.pytest_plugin import PROTECTION
from memleak.pytest_plugin.suite import suite_of
from memleak.render import terminal, write_reports
from memleak.system.errors import UsageError
from memleak.system.text import printable, without_commands


def _report_of(reported: dict[str, list[Any]]) -> Report:
    results = [from_plain(Result, plain) for test in sorted(reported) for plain in reported[test]]
    return Report(describe_environment(), results)


def write_files(session: pytest.Session, reported: dict[str, list[Any]]) -> None:
    suite, report = suite_of(session.config), _report_of(reported)
    if protection := session.config.pluginmanager.get_plugin(PROTECTION):
        report.results[:] = [replace(one, set_aside=protection.undone.set_aside) for one in report.results]
    try:
        write_reports(report, suite.reports)
        if suite.baseline and not suite.comparison:
            passed = (result for result in report.results if result.ok)
            ranks = ranks_in_job()
            entries = {(r.name, kind_of_result(r)): entry_of(r, ranks, torch_version()) for r in passed}
            update_baseline(suite.baseline, entries)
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
