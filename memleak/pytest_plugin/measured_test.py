"""Measures one test body, or one benchmarked function, as its markers ask."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from memleak.agent.diagnosis.peaks import PeakTracer
from memleak.agent.facts import draft_for
from memleak.agent.failures import failure_of
from memleak.agent.probes import registry
from memleak.agent.retention import Retention
from memleak.agent.session import Session
from memleak.analysis.limits import limit_findings, require_measured
from memleak.analysis.staying import with_holders
from memleak.api import Usage, measuring
from memleak.capture.records import Plan, Stop
from memleak.checkpoints.saves import with_saved_checkpoints
from memleak.emulator.labels import with_card, with_emulation
from memleak.emulator.launch import ranks_in_job
from memleak.model.results import PEAK_METRICS, RETAINED, UNDECIDED, Result, decide
from memleak.model.site import Site
from memleak.pytest_plugin.bookkeeping import Rewinder
from memleak.pytest_plugin.markers import MarkerOptions
from memleak.pytest_plugin.suite import suite_of

_SUITE_SECONDS = 1  # under --memleak-all, a test that is flat is not repeated for longer
_Attempt = contextlib.AbstractContextManager[None]


def result_of_usage(name: str, usage: Usage) -> Result:
    probe = registry.probe_for(usage.device)
    metrics: dict[str, float] = {"peak_bytes": usage.peak_bytes, "resident_bytes": usage.resident_bytes}
    if (workspace := probe.other_metrics().get("workspace_bytes")) is not None:
        metrics["workspace_bytes"] = workspace
    draft = replace(draft_for(name, probe), metrics=metrics, notes=[*filter(None, [probe.caveat])])
    return with_emulation(decide(draft, doubt=usage._blind_spot), usage._omissions)


class MeasuredTest:
    """Sync and async bodies alike run as `for attempt in test.attempts(body): with attempt: ...`."""

    def __init__(self, item: pytest.Function, options: MarkerOptions) -> None:
        self._item, self.options = item, options
        self._comparison = suite_of(item.config).comparison
        self._device = registry.resolve(options.settings.device)
        self._settings = options.settings.updated(threads=torch.get_num_threads())
        if entry := suite_of(item.config).entry_for(item.nodeid, options.settings.device):
            self._settings = self._settings.updated(threads=entry.threads)
            if entry.steps:
                self._settings = self._settings.updated(steps=entry.steps, warmup=entry.warmup)
        self.has_run, self.is_repeatable = False, True
        self._once: Result | None = None
        self._repeated: Result | None = None
        self._peak_sites: dict[str, list[Site]] = {}

    @property
    def _folder(self) -> Path | None:
        folder = self._item.funcargs.get("tmp_path") or self._item.funcargs.get("tmpdir")
        return Path(str(folder)) if folder and self.options.inspects_checkpoints else None

    @contextlib.contextmanager
    def attempts(self, body: object) -> Iterator[Iterator[_Attempt]]:
        self.has_run = True
        with contextlib.ExitStack() as stack:
            if self._settings.threads != torch.get_num_threads():
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self._settings.threads)
            if not self.options.repeats:
                yield iter([self._first_run()])
                return
            rewinder = stack.enter_context(contextlib.closing(Rewinder(self._item)))
            plan = Plan(self._item.nodeid, self._settings, "The test", checkpoints=self._folder)
            plan = replace(
                plan,
                explains_peaks=bool(self._comparison),
                pass_seconds=_SUITE_SECONDS if self.options.is_suite_wide else None,
            )
            yield self._repeat(stack.enter_context(Session.unsupervised(plan, self._device)), body, rewinder)

    def _repeat(self, session: Session, body: object, rewinder: Rewinder) -> Iterator[_Attempt]:
        session.begin(body)
        yield self._first_run()
        while self.is_repeatable and not session.status.progress.has_ended and session.step_done():
            rewinder.rewind()
            yield self._later_run(session)
        if self.is_repeatable:
            if not session.status.progress.has_ended:
                session.finish()
            self._repeated, self._peak_sites = session.result(), session.status.diagnoses.peak_sites

    @contextlib.contextmanager
    def _first_run(self) -> Iterator[None]:
        __tracebackhide__ = True
        if not self.options.measures_once:
            yield
            return
        peak_limit, retained_limit = self.options.peak_limit, self.options.retained_limit
        retention = None if retained_limit is None else Retention()
        tracer = PeakTracer(self._device, is_auto=self._settings.device == "auto")
        with contextlib.closing(tracer), measuring(self._settings.device) as usage:
            yield
            if retention:
                retention.note_stacks()
        result = result_of_usage(self._item.nodeid, usage)
        self._peak_sites = {metric: tracer.sites(metric, result.device) for metric in PEAK_METRICS}
        limits = {} if peak_limit is None else {"peak_bytes": peak_limit}
        if retention and retained_limit is not None:
            size, self._peak_sites[RETAINED], holding = retention.measure(retained_limit)
            result = replace(result, metrics=result.metrics | {RETAINED: size}, holders=holding.holders)
            limits[RETAINED] = retained_limit
        broken = limit_findings(result.metrics, limits, result.device)
        findings = (replace(one, sites=self._peak_sites.get(one.metric or "", [])) for one in broken)
        self._once = replace(result, findings=[with_holders(one, result.holders) for one in findings])

    @contextlib.contextmanager
    def _later_run(self, session: Session) -> Iterator[None]:
        try:
            yield
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
            failure = failure_of(error)
            if session.status.stop or failure.is_out_of_memory:
                session.finish(Stop.FAILED, error)
                return
            run = f"run {session.status.progress.taken + 1} {failure.description}"
            doubt = f"The test is not repeatable: it passed, but {run}. There is no leak verdict."
            draft = Result(self._item.nodeid, UNDECIDED, traceback=failure.traceback)
            self._repeated, self.is_repeatable = decide(draft, doubt=doubt), False

    def result(self) -> Result:
        """Return one result for all the markers of the test."""
        parts = [part for part in (self._once, self._repeated) if part]
        last = parts[-1] if parts else Result(self._item.nodeid, UNDECIDED)
        metrics = {name: value for part in parts for name, value in part.metrics.items()}
        findings = [finding for part in parts for finding in part.findings]
        notes = list(dict.fromkeys(note for part in parts for note in part.notes))
        draft = replace(last, metrics=metrics, findings=findings, notes=notes)
        doubts = [part.reason for part in parts if part.reason]
        if self._folder and "file_bytes" not in draft.metrics:
            draft, unread = with_saved_checkpoints(draft, self._folder, self._settings)
            doubts += unread
            if not unread and "file_bytes" not in draft.metrics:
                doubts.append("The test left no checkpoint in tmp_path, so nothing was inspected.")
        elif self.options.inspects_checkpoints and not self._folder:
            doubts.append("memleak_checkpoint inspects tmp_path, but the test does not use that fixture.")
        if not self.options.repeats:
            device = draft.device or self._device
            broken = limit_findings(draft.metrics, self._settings.limits, device)
            draft = replace(draft, findings=draft.findings + broken)
        result = with_card(decide(draft, doubt=" ".join(doubts)))
        (result,) = require_measured([result], self.options.own_limits)
        if self._comparison:
            gates_peaks = self.options.peak_limit is not None or self._settings.has_peak_limit
            result = self._comparison.apply(result, result.name, ranks_in_job(), gates_peaks=gates_peaks)
        sites = self._peak_sites
        findings = [replace(f, sites=f.sites or sites.get(f.metric or "", [])) for f in result.findings]
        return replace(result, findings=findings)
