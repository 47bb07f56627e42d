"""Puts what is known at the moment of a shortage into the capture, since the process may not outlive it."""

import re
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import psutil
import torch

from memleak.agent.diagnosis.breakdown.remains import remains_of
from memleak.agent.diagnosis.holders import find_holders
from memleak.agent.diagnosis.walk import HANDLED, SAVED, drop_copies_of_locals
from memleak.agent.diagnosis.weights import heaviest
from memleak.agent.explaining import Explaining
from memleak.agent.out_of_memory.step_code import is_step_code
from memleak.agent.probes import registry
from memleak.agent.probes.cuda import CudaProbe
from memleak.agent.probes.sampler import Sampler
from memleak.analysis.review import has_time_to_diagnose
from memleak.capture.file import Capture
from memleak.capture.records import Shortage
from memleak.model.breakdown import Breakdown
from memleak.model.places import Places
from memleak.model.units import parse_size
from memleak.system.garbage import collector_paused
from memleak.system.host_memory import available_bytes, private_bytes
from memleak.system.stacks import Stack, stack_of, stack_of_error
from memleak.system.threads import frames_in_backward, others_held, program_thread

_REQUEST = re.compile(r"(?i)(?:tried to allocate|unable to allocate|requested +:) ([\d.]+ [KMGT]?i?B)")
_NOTABLE_SHARE = 1 / 100  # of the host's memory, for data that is no tensor


class Recorder:
    """Keeps the latest shortage, since a program may catch one and go on."""

    def __init__(
        self, capture: Capture, sampler: Sampler, explaining: Explaining, workload: Callable[[], object]
    ) -> None:
        self._capture, self._status, self._sampler = capture, capture.status, sampler
        self._explaining, self._workload = explaining, workload
        self._step_stack: Stack = ()
        self.evaluation: Recorder | None = None  # that of the one that is under way
        self._lock = threading.Lock()  # several cards may fill at once

    def note_step(self) -> None:
        """Call at the end of some steps, so that their code is known."""
        self._step_stack = stack_of(sys._getframe())

    def on_refusal(self, device: str, request: int) -> None:
        is_in_backward = torch._C._current_graph_task_id() >= 0  # whose thread has no frames of the program
        callers = frames_in_backward() if is_in_backward else []
        self._record(device, request, stack_of(callers[0] if callers else sys._getframe()), None)

    def on_host_nearly_full(self) -> None:
        self._record("host", None, stack_of(sys._current_frames().get(program_thread())), None)

    @property
    def has_this_moment(self) -> bool:
        shortage = self._status.shortage
        if shortage is None or not (shortage.request and shortage.breakdown):
            return False
        return shortage.is_last_event(self._status.progress, self._capture.step)

    def after_error(self, error: BaseException, device: str) -> None:
        """Record what an out-of-memory error has left, where its moment was not seen."""
        found = _REQUEST.search(str(error).replace(" bytes", " B"))
        request = int(parse_size(found[1])) if found else None
        is_on_host = device == "cpu" or not isinstance(error, torch.OutOfMemoryError)
        self._record("host" if is_on_host else device, request, stack_of_error(error), error)

    @property
    def _step(self) -> tuple[int, int]:
        return self._status.progress.generation, self._capture.step

    def _record(self, device: str, request: int | None, stack: Stack, error: BaseException | None) -> None:
        if self._status.stop or self._lock.locked():
            return
        start = time.monotonic()
        with self._lock, collector_paused(), others_held():
            is_affordable = error or self._status.shortage is None or has_time_to_diagnose(self._status)
            shortage = self._figures(device, request, stack)
            if is_affordable or device != "host":  # where an earlier record says more than these
                self._status.shortage = shortage
                self._capture.publish()  # a search may be more than the process lives to see
            if is_affordable:
                self._status.shortage = self._explained(shortage, stack, error)
                self._capture.publish()
                drop_copies_of_locals(self._workload())
        self._status.diagnoses.seconds += time.monotonic() - start

    def _figures(self, device: str, request: int | None, stack: Stack) -> Shortage:
        places, probe = Places(), registry.probe_for("cpu" if device == "host" else device)
        site = next(iter(places.sites({places.of(stack): request or 1})), None)
        shortage = Shortage(device, self._step, request, site and replace(site, bytes=request or 0), 0)
        if isinstance(probe, CudaProbe):
            reserved, unused, free = probe.room()
            others = probe.other_processes()
            shortage = replace(shortage, capacity=reserved + free, free=free, unused=unused, others=others)
        else:
            free = available_bytes()
            shortage = replace(shortage, capacity=private_bytes(psutil.Process()) + free, free=free)
        usage, progress = self._sampler.usage.get(probe.device), self._status.progress
        trains = self._capture.plan.role.runs_by_itself and not progress.serves
        if progress.counts_seconds or not is_step_code(stack, self._step_stack, trains=trains):
            has_trained = (
                trains and bool(self._step_stack) and not (progress.counts_calls or progress.counts_seconds)
            )
            shortage = replace(shortage, is_outside_step=has_trained)
            other = self.evaluation  # whose batches are compared with each other
            is_in_it = other and is_step_code(stack, other._step_stack, trains=False)
            usage = other._sampler.usage.get(probe.device) if other and is_in_it else None
        if usage:
            rise = usage.rise_so_far() + (request or 0)
            shortage = replace(shortage, rise=rise, usual_rise=usage.usual_rise)
        return shortage

    def _explained(self, shortage: Shortage, stack: Stack, error: BaseException | None) -> Shortage:
        is_host, workload = shortage.device == "host", error or self._workload()
        probe = registry.probe_for("cpu" if is_host else shortage.device)
        holders = find_holders({one.address: one.size for one in probe.blocks()}, workload=workload).holders
        if is_host:
            holders += heaviest(workload, int(_NOTABLE_SHARE * (shortage.capacity - shortage.free)))
        breakdown: Breakdown | None = (
            None if is_host or error else self._explaining.at_refusal(probe.device, stack)
        )
        breakdown = breakdown or replace(
            remains_of(probe, stack),
            moment="after-out-of-memory" if error else "out-of-memory",
            refused_bytes=None if error else shortage.request,
        )
        return replace(
            shortage,
            holders=sorted(holders, key=lambda one: -one.bytes),
            breakdown=breakdown,
            handled=sum(one.bytes for one in holders if one.path.startswith(HANDLED)),
            in_graphs=sum(one.bytes for one in holders if one.path.endswith(SAVED)),
        )
