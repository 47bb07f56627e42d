"""`check`, `measure` and `holders`, which run in the user's own process."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from memleak.agent.diagnosis.breakdown.block import BlockExplainer
from memleak.agent.holding import holders_of, live_blocks
from memleak.agent.probes import registry
from memleak.agent.probes.base import Meter
from memleak.agent.probes.collector import Collector
from memleak.agent.probes.heap import native_heap_reader
from memleak.agent.session import Session
from memleak.agent.steps.stepping import run_steps
from memleak.analysis.limits import require_measured
from memleak.capture.records import Plan
from memleak.emulator.choice import require_configured_gpu
from memleak.emulator.labels import omissions_so_far
from memleak.model.breakdown import Breakdown
from memleak.model.results import Result
from memleak.settings import Settings, load_settings
from memleak.system.errors import CheckFailed

Device = str | torch.device
Step = Callable[[], Any] | Iterator[Any]


def check(
    step: Callable[[], Any] | Iterator[Any],
    *,
    device: Device | None = None,
    steps: int | None = None,
    warmup: int | None = None,
    max_time: float | None = None,
    limits: Mapping[str, float | str] | None = None,
    tolerate: Mapping[str, float | str] | None = None,
    ignore: Sequence[str] | None = None,
    strict: bool | None = None,
) -> Result:
    """Run `step` again and again, and say whether it leaks. Its exceptions pass through.

    What is not given comes from `[tool.memleak]`.

    Args:
        step: A callable that takes one step, or a generator object that yields after each.
        device: `auto`, `cpu` or `cuda[:N]`: where the metrics are taken. Growth is judged on all in use.
        steps: Run exactly this many measured steps. By default the length adapts to the evidence.
        warmup: Steps to run before measuring.
        max_time: Seconds that an adaptive run may take.
        limits: Metric name to highest value, such as `{"peak_bytes": "64 MiB"}`.
        tolerate: Resource to the growth per step that is accepted, such as `{"python": "1 KiB"}`.
        ignore: Allocation sites whose growth is only noted: `file.py:LINE`, a file, a folder or a module.
        strict: Fail plain Python data that grows by less than 1 KiB a step, too.
    """
    settings = load_settings().updated(device=device, steps=steps, warmup=warmup, max_time=max_time)
    settings = settings.updated(limits=limits, tolerate=tolerate, ignore=ignore, strict=strict)
    return run_check(step, settings, own_limits=limits or {})


def run_check(step: Step, settings: Settings, *, own_limits: Iterable[str], name: str = "") -> Result:
    """`own_limits` were set for this check alone, so each of them must get measured."""
    if not callable(step) and not isinstance(step, Iterator):
        raise TypeError(f"check() takes a step callable or a generator object, not a {type(step).__name__}.")
    require_configured_gpu(settings)
    name = name or getattr(step, "__qualname__", type(step).__name__).replace(".<locals>", "")
    with Session.unsupervised(Plan(name, settings), registry.resolve(settings.device)) as session:
        run_steps(session, step)
        return require_measured([session.result()], own_limits)[0]


def holders(device: Device | None = "auto") -> Result:
    """Return the tensor bytes that are alive now, in `holders`, by the name that holds them.

    Nothing needs to have been started before. `auto` is the GPU that holds the most, or else the CPU.
    """
    choice = load_settings().updated(device=device).device
    with registry.cpu_probe().listening():
        gc.collect()
        probes = (
            [registry.probe_for(registry.resolve(choice))] if choice != "auto" else registry.probes_in_use()
        )
        fullest = live_blocks(probes)[0]
    return holders_of(*fullest)


class Usage:
    """The tensor memory of a `measure` block, counted from its entry. It can be read inside it too."""

    def __init__(self, device: str, *, is_auto: bool) -> None:
        names = [device]
        if is_auto and device.startswith("cuda"):
            names += [*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cpu"]
        self._meters = [Meter(registry.probe_for(name)) for name in dict.fromkeys(names)]
        self._peaks = dict.fromkeys(self._meters, 0)
        self._final: tuple[str, str, int, int] | None = None
        self._blind_spot: str | None = None
        self._omissions = omissions_so_far()
        self._explainer: BlockExplainer | None = None

    def _figures(self) -> tuple[str, str, int, int]:
        if self._final is not None:
            return self._final
        readings = {meter: meter.read() for meter in self._meters}
        for meter, reading in readings.items():
            self._peaks[meter] = max(self._peaks[meter], reading.peak - meter.start.live)
        # Under `auto` the last meter is the CPU's, for a block that allocated on no GPU.
        used = [meter for meter in self._meters[:-1] if meter.saw_use()]
        meter = max(used, key=self._peaks.__getitem__, default=self._meters[-1])
        self._blind_spot = meter.blind_spot()
        resident = readings[meter].live - meter.start.live
        return meter.probe.device, meter.probe.name, self._peaks[meter], resident

    @property
    def device(self) -> str:
        """Where it was measured."""
        return self._figures()[0]

    @property
    def probe(self) -> str:
        """What counted the bytes: `counting-allocator`, `cuda`, `sim` or the fallback `python`."""
        return self._figures()[1]

    @property
    def peak_bytes(self) -> int:
        """The most tensor bytes that were alive at once."""
        return self._figures()[2]

    @property
    def resident_bytes(self) -> int:
        """The tensor bytes that remain. It is negative if the block freed older tensors."""
        return self._figures()[3]

    @property
    def breakdown(self) -> Breakdown | None:
        """What `peak_bytes` is made of, if `measure` was asked for that."""
        return self._explainer.breakdown(self.device) if self._explainer else None

    def __repr__(self) -> str:
        return "Usage(device={!r}, probe={!r}, peak_bytes={}, resident_bytes={})".format(*self._figures())


@contextlib.contextmanager
def measure(device: Device | None = None, *, breakdown: bool = False) -> Iterator[Usage]:
    """Measure the peak and the remaining tensor bytes of a block. `breakdown` explains the peak too.

    Raises `CheckFailed` on leaving it if the device's counters were not measuring.
    """
    settings = load_settings().updated(device=device, breakdown=breakdown)
    require_configured_gpu(settings)
    with measuring(settings.device) as usage:
        usage._explainer = BlockExplainer() if breakdown else None
        try:
            yield usage
        finally:
            if usage._explainer:
                usage._explainer.finish(usage.device)
    if usage._blind_spot:
        raise CheckFailed(usage._blind_spot)


@contextlib.contextmanager
def measuring(device: str) -> Iterator[Usage]:
    resolved = registry.resolve(device)
    native_heap_reader()  # its trial allocation must not fall inside the block, should that run a check
    cpu = registry.cpu_probe()
    with cpu.listening(), contextlib.closing(Collector(cpu.passing_on_errors)) as collector:
        usage = Usage(resolved, is_auto=device == "auto")
        try:
            yield usage
        finally:
            collector.collect()
            usage._final = usage._figures()
            usage._meters.clear()
            usage._peaks.clear()
