"""The pytest plugin. Every suite loads this file, so the rest is imported only once a test needs it."""

import os
from collections.abc import Generator
from typing import Any

import pytest

MARKERS = {
    "memleak": "memleak(steps=, device=, limits=, warmup=, max_time=, tolerate=, ignore=, strict=): "
    "repeat the test body, and fail if it leaks",
    "memleak_peak": "memleak_peak(limit, device=): "
    "run the test body once, and fail if tensors peak above the limit",
    "memleak_freed": "memleak_freed(limit=, device=): "
    "run the test body once, and fail on tensors that it leaves alive",
    "memleak_checkpoint": "memleak_checkpoint(max_waste_share=, max_waste_bytes=, limits=): "
    "fail if a checkpoint left in tmp_path is bloated",
}
REPORTS = ("json", "html", "markdown")
_VALUES = {
    "device": ("DEVICE", "where to measure: auto, cpu, cuda[:N] or sim"),
    "gpu": ("CARD", "run the tests on this emulated card, such as h100"),
    "gpus": ("N", "emulate N cards"),
    "values": ("WHICH", "what the emulator computes: auto, all or none"),
    "world_size": ("N", "emulate just one rank of N"),
    "rank": ("R", "which rank of --memleak-world-size"),
    "baseline": ("FILE", "compare the measured tests with this baseline"),
    **{name: ("FILE", f"write the results as {name}") for name in REPORTS},
}
_SWITCHES = {
    "all": "apply the memleak marker to every selected test",
    "update": "record the measured tests in the baseline",
    "compare_emulated": "compare with the baseline across real and emulated cards",
    "write_files": "keep the tests' files, even if the emulator skipped values",
}
PROTECTION = "memleak-protection"  # the name of that plugin
NEEDS_CARD = "[tool.memleak] asks for an emulated"  # starts the reason for a skip
RESULTS = "memleak_results"  # an attribute of test reports, which xdist passes on


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("memleak", "memory leaks in PyTorch code")
    for name, (metavar, text) in _VALUES.items():
        group.addoption(f"--memleak-{name.replace('_', '-')}", metavar=metavar, default=None, help=text)
        parser.addini(f"memleak_{name}", text, default=None)
    for name, text in _SWITCHES.items():
        group.addoption(f"--memleak-{name.replace('_', '-')}", action="store_true", default=None, help=text)
        if name != "update":
            parser.addini(f"memleak_{name}", text, type="bool", default=False)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Start the emulated GPU, before a conftest.py imports torch. Every test sees it, so only options do."""
    given = vars(early_config.known_args_namespace)
    names = {name: f"memleak_{name}" for name in ("gpu", "gpus", "values", "world_size", "rank", "device")}
    flags = {name: given.get(key) or early_config.getini(key) or None for name, key in names.items()}
    if "MEMLEAK_UNDO_LOG" in os.environ or any(flags[name] for name in names if name != "device"):
        from memleak.pytest_plugin.emulation import start

        flags["write_files"] = (
            given.get("memleak_write_files") or early_config.getini("memleak_write_files") or None
        )
        start(early_config, flags)


def option(config: pytest.Config, name: str) -> Any:
    """Return a flag, or else its ini value. Paths become absolute, since tests change folder."""
    value, folder = config.getoption(f"memleak_{name}"), config.invocation_params.dir
    if value is None and name != "update":
        value, folder = config.getini(f"memleak_{name}"), config.rootpath
    return folder / value if value and name in ("baseline", *REPORTS) else value


def pytest_configure(config: pytest.Config) -> None:
    for line in MARKERS.values():
        config.addinivalue_line("markers", line)
    config.pluginmanager.register(_Plugin(config), "memleak-lazy")


class _Plugin:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._reported: dict[str, list[Any]] = {}
        self._unmeasured: set[str] = set()  # tests that passed
        self._is_asked_for = any(option(config, name) for name in (*_VALUES, *_SWITCHES))
        if self._is_asked_for:
            from memleak.pytest_plugin.suite import suite_of

            suite_of(config)  # refuses bad options before any test runs

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not self._config.option.collectonly and any(map(is_measured, session.items)):
            from memleak.agent.probes.registry import cpu_probe

            cpu_probe()  # before any fixture makes a tensor

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if is_measured(item):
            from memleak.pytest_plugin.emulation import require_configured_card

            require_configured_card(item)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if not is_measured(item):
            return (yield)
        from memleak.pytest_plugin.calls import measured_call

        with measured_call(item):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call" and hasattr(item, RESULTS):
            setattr(report, RESULTS, vars(item).pop(RESULTS))
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if results := getattr(report, RESULTS, None):
            self._reported[report.nodeid] = results
        elif self._is_asked_for and report.when == "call" and report.passed:
            self._unmeasured.add(report.nodeid)
        if report.when == "teardown" and report.nodeid in self._reported:
            from memleak.pytest_plugin.junit import move_properties_to_suite

            move_properties_to_suite(self._config, report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_worker = hasattr(self._config, "workerinput")
        if self._is_asked_for and not is_worker and not self._config.option.collectonly:
            from memleak.pytest_plugin.summary import write_files

            write_files(session, self._reported, self._unmeasured)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        skipped = terminalreporter.stats.get("skipped", ())
        if reasons := [one.longrepr[2] for one in skipped if NEEDS_CARD in str(one.longrepr)]:
            reason = reasons[0].removeprefix("Skipped: ")
            terminalreporter.line(
                f"memleak: {len(reasons):,} measured test(s) did not run. {reason}", yellow=True
            )
        if self._reported:
            from memleak.pytest_plugin.summary import show_summary

            show_summary(terminalreporter, self._reported)


def is_measured(item: pytest.Item) -> bool:
    has_fixture = "memleak_probe" in getattr(item, "fixturenames", ())
    is_marked = any(mark.name in MARKERS for mark in item.iter_markers())
    return has_fixture or is_marked or bool(option(item.config, "all"))


@pytest.fixture
def memleak_probe(request: pytest.FixtureRequest) -> Any:
    """Offers `check`, `measure` and `device`, and adds the results to the test's report."""
    from memleak.pytest_plugin.fixture import Probe

    return Probe(request.node)
