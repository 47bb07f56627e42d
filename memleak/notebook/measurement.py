"""Measures one cell: its peak while it runs, and what it has left once IPython has stored its outcome."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from memleak.agent.diagnosis.notebook_names import OUTPUT, TRACEBACK
from memleak.agent.diagnosis.peaks import PeakTracer
from memleak.agent.facts import draft_for
from memleak.agent.failures import failure_of
from memleak.agent.probes import registry
from memleak.agent.retention import Retention
from memleak.analysis.limits import limit_findings
from memleak.analysis.staying import with_holders
from memleak.api import Usage, measuring
from memleak.emulator.labels import omissions_so_far, with_emulation
from memleak.model.results import RETAINED, Holder, Result, Table, decide
from memleak.model.site import Site
from memleak.settings import Settings

_CLEAR_FRAMES = "`import sys, traceback; traceback.clear_frames(sys.last_traceback)`"


class CellMeasurement:
    """Call `run`, and then `result` when the cell is over."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._name, self._settings, self._omissions = name, settings, omissions_so_far()
        self._device = registry.resolve(settings.device)
        self._retention = Retention()
        self._error: str | None = None
        self._usage: Usage | None = None
        self._peak_sites: list[Site] = []

    def run(self, cell: Callable[[], object]) -> object:
        """Return what the cell returns. Its exceptions pass through."""
        __tracebackhide__ = True
        tracer = PeakTracer(self._device, is_auto=self._settings.device == "auto")
        try:
            with contextlib.closing(tracer), measuring(self._settings.device) as self._usage:
                try:
                    return cell()
                except BaseException as error:
                    self._error = f"The cell {failure_of(error).description}."
                    raise
                finally:
                    self._retention.note_stacks()
        finally:
            self._peak_sites = tracer.sites("peak_bytes", self._usage.device) if self._usage else []

    def result(self) -> Result:
        usage, limits = self._usage, self._settings.limits
        assert usage is not None
        size, sites, (holders, _) = self._retention.measure(limits.get(RETAINED))
        probe = registry.probe_for(usage.device)
        metrics: dict[str, float] = {"peak_bytes": usage.peak_bytes, RETAINED: size}
        draft = replace(draft_for(self._name, probe), metrics=metrics, holders=holders)
        by_metric = {"peak_bytes": self._peak_sites, RETAINED: sites}
        broken = limit_findings(metrics, limits, usage.device)
        findings = [with_holders(replace(one, sites=by_metric[one.metric or ""]), holders) for one in broken]
        notes = [*dict.fromkeys(_cures(holders)), *filter(None, [probe.caveat])]
        draft = replace(draft, findings=findings, notes=notes, tables=_tables(holders, self._peak_sites))
        return with_emulation(decide(draft, doubt=usage._blind_spot, error=self._error), self._omissions)


def _cures(holders: list[Holder]) -> Iterator[str]:
    for holder in holders:
        if holder.path.startswith(OUTPUT):
            # `%reset out` would leave it in the shell's table of hidden names.
            number = holder.path.removeprefix(OUTPUT).partition("]")[0]
            cure = f"`%xdel _{number}` frees it, and a ; at the end of a cell prevents it."
            yield f"IPython keeps what a cell shows, under several names. {cure}"
        elif holder.path.startswith(TRACEBACK):
            yield f"The last error's traceback keeps its local variables alive. {_CLEAR_FRAMES} frees them."


def _tables(holders: list[Holder], peak_sites: list[Site]) -> list[Table]:
    left: list[list[str | int]] = [[one.path, one.bytes] for one in holders]
    lines: list[list[str | int]] = [[f"{one.file}:{one.line}", one.bytes, one.source] for one in peak_sites]
    tables = [Table("Left behind", ["holder", "live_bytes"], left)]
    tables.append(Table("At the peak", ["line", "live_bytes", "source"], lines))
    return [table for table in tables if table.rows]
