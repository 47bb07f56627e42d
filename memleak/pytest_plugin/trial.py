"""Measures one test body, or one benchmarked function, as its markers ask."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
import torch

from memleak.analysis.limits import limit_findings, require_measured
from memleak.api import Usage, measuring
from memleak.devices import registry
from memleak.diagnosis.peaks import PeakTracer
from memleak.emulator.labels import with_card, with_emulation
from memleak.model.results import Result, Site
from memleak.pytest_plugin.bookkeeping import Rewinder
from memleak.pytest_plugin.markers import Wishes
from memleak.pytest_plugin.suite import suite_of
from memleak.runner.driving import describe_error, user_traceback
from memleak.runner.findings import Judgement
from memleak.runner.session import Plan, Session, is_out_of_memory

NOT_REPEATABLE = "The test is not repeatable"
_Attempt = contextlib.AbstractContextManager[None]


def result_of_usage(name: str, usage: Usage) -> Result:
    probe = registry.probe_for(usage.device)
    judgement = Judgement(
        metrics={"peak_bytes": usage.peak_bytes, "resident_bytes": usage.resident_bytes},
        notes=list(filter(None, [probe.caveat])),
        doubts=list(filter(None, [usage._blind_spot])),
    )
    if (workspace := probe.other_metrics().get("workspace_bytes")) is not None:
        judgement.metrics["workspace_bytes"] = workspace
    result = judgement.result(
        name,
        device=usage.device,
        probe=usage.probe,
        gpu=probe.gpu,
        threads=torch.get_num_threads(),
        cpu_capability=torch.backends.cpu.get_cpu_capability(),
    )
    return with_emulation(result, usage._omissions)


class Trial:
    """Sync and async bodies alike run as `for attempt in trial.attempts(body): with attempt: ...`."""

    def __init__(self, item: pytest.Function, wishes: Wishes) -> None:
        self._item, self._wishes = item, wishes
        self._comparison = suite_of(item.config).comparison
        self._device = registry.resolve(wishes.settings.device)
        self._settings = wishes.settings.updated(threads=torch.get_num_threads())
        if entry := suite_of(item.config).entry_for(item.nodeid, wishes.settings.device):
            self._settings = self._settings.updated(threads=entry.threads)
            if entry.steps:
                self._settings = self._settings.updated(steps=entry.steps, warmup=entry.warmup)
        self.has_run = False
        self._once: Result | None = None
        self._repeated: Result | None = None
        self._peak_sites: Callable[[str, str | None], list[Site]] = lambda metric, device: []

    @property
    def _folder(self) -> Path | None:
        folder = self._item.funcargs.get("tmp_path") or self._item.funcargs.get("tmpdir")
        return Path(str(folder)) if folder and self._wishes.inspects_checkpoints else None

    @contextlib.contextmanager
    def attempts(self, body: object) -> Iterator[Iterator[_Attempt]]:
        self.has_run = True
        with contextlib.ExitStack() as stack:
            if self._settings.threads != torch.get_num_threads():
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self._settings.threads)
            if not self._wishes.repeats:
                yield iter([self._first_run()])
                return
            rewinder = stack.enter_context(contextlib.closing(Rewinder(self._item)))
            plan = Plan(
                self._item.nodeid,
                self._settings,
                self._device,
                self._folder,
                explain_peaks=bool(self._comparison),
            )
            session = stack.enter_context(Session(plan))
            self._peak_sites = session.peak_sites
            yield self._repeat(session, body, rewinder)

    def _repeat(self, session: Session, body: object, rewinder: Rewinder) -> Iterator[_Attempt]:
        session.begin(body)
        yield self._first_run()
        while self._repeated is None and session.step_done():
            rewinder.rewind()
            yield self._later_run(session)
        self._repeated = self._repeated or session.finish()

    @contextlib.contextmanager
    def _first_run(self) -> Iterator[None]:
        __tracebackhide__ = True
        if self._wishes.peak_limit is None:
            yield
            return
        tracer = PeakTracer(self._device, is_auto=self._settings.device == "auto")
        with contextlib.closing(tracer), measuring(self._settings.device) as usage:
            yield
        if not self._wishes.repeats:
            self._peak_sites = tracer.sites
        result = result_of_usage(self._item.nodeid, usage)
        findings = limit_findings(result.metrics, {"peak_bytes": self._wishes.peak_limit}, result.device)
        sites = tracer.sites("peak_bytes", result.device)
        self._once = dataclasses.replace(
            result, findings=[dataclasses.replace(f, sites=sites) for f in findings]
        )

    @contextlib.contextmanager
    def _later_run(self, session: Session) -> Iterator[None]:
        try:
            yield
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
            if not session.is_measuring or is_out_of_memory(error):
                self._repeated = session.finish(f"the test {describe_error(error)}", error=error)
                return
            run = session.sampler.step + self._settings.warmup + 1
            reason = (
                f"{NOT_REPEATABLE}: it passed, but run {run} {describe_error(error)}. "
                "There is no leak verdict."
            )
            self._repeated = Result(
                self._item.nodeid, "inconclusive", reason=reason, traceback=user_traceback(error)
            )

    def result(self) -> Result:
        """Return one result for all the markers of the test."""
        parts = [part for part in (self._once, self._repeated) if part]
        judgement = Judgement()
        for part in parts:
            judgement.metrics |= part.metrics
            judgement.findings += part.findings
            judgement.notes += [note for note in part.notes if note not in judgement.notes]
            judgement.doubts += filter(None, [part.reason])
        if self._wishes.inspects_checkpoints:
            self._add_checkpoints(judgement)
        if not self._wishes.repeats:
            device = parts[-1].device if parts else self._device
            judgement.findings += limit_findings(judgement.metrics, self._settings.limits, device)
        judged = judgement.result(self._item.nodeid)
        fields = {
            name: getattr(judged, name)
            for name in ("verdict", "ok", "metrics", "findings", "notes", "reason")
        }
        result = with_card(dataclasses.replace(parts[-1] if parts else judged, **fields))
        result = require_measured([result], self._wishes.own_limits)[0]
        if self._comparison:
            result = self._comparison.apply(result, result.name)
        findings = [
            f
            if f.sites or not f.metric
            else dataclasses.replace(f, sites=self._peak_sites(f.metric, result.device))
            for f in result.findings
        ]
        return dataclasses.replace(result, findings=findings)

    def _add_checkpoints(self, judgement: Judgement) -> None:
        if self._folder is None:
            judgement.doubts.append(
                "memleak_checkpoint inspects tmp_path, but the test does not use that fixture."
            )
        elif "file_bytes" not in judgement.metrics and not judgement.add_checkpoints(
            self._folder, self._settings
        ):
            judgement.doubts.append("The test left no checkpoint in tmp_path, so nothing was inspected.")
