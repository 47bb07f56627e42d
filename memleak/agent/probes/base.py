"""What every device's tensor probe offers."""

import contextlib
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from memleak.system.host_memory import available_bytes
from memleak.system.stacks import Block, Stack


class Reading(NamedTuple):
    live: int
    peak: int  # since the same meter's last reading
    blocks: int


Counters = tuple[int, int, int]  # a Reading without the cost of its names
# How many steps still have a live block, the sum of the ages at which the others lost their last, and the
# stamp that blocks get from now on.
Ages = tuple[int, int, int]


class TensorProbe(ABC):
    """Counts the tensor bytes of one device. There is one per device and process."""

    device: str
    name: str
    caveat: str | None = None  # goes into the notes of every result that relies on this probe
    is_gpu = False  # it has memory of its own, and counts only once the workload uses it
    tracing_grows_heap = False
    # Ends the step with a given stamp, and returns True, if its counters are all those of the one before.
    repeat_step: Callable[[int], bool] | None = None
    BLIND = "Allocations bypassed the counters."

    def __init__(self) -> None:
        self._meters: list[weakref.ref[Meter]] = []
        self._tracers = 0
        self.blind_readings = 0  # those that were taken while the counters missed allocations

    @property
    def keeps_own_peak(self) -> bool:
        """Whether the peak can be reset without the program's noticing."""
        return True

    @property
    def gpu(self) -> str | None:
        """The name of the card, if the device is one."""
        return None

    @abstractmethod
    def _take_reading(self, reset_peak: bool) -> Counters: ...

    @abstractmethod
    def freed_bytes(self) -> int:
        """Return a running total of freed bytes, for this thread alone where the probe can tell."""

    @abstractmethod
    def _set_tracing(self, on: bool) -> None: ...

    @abstractmethod
    def blocks(self) -> list[Block]:
        """Return the live blocks. Those allocated while tracing carry their stack."""

    @abstractmethod
    def bytes_at_peak(self) -> dict[Stack, int]:
        """Return the traced bytes by stack at the highest point since the last call."""

    def end_step(self) -> Ages | None:
        """Stamp further blocks with the next step, where the probe sees each block."""
        return None

    def oldest_since(self, first: int) -> int:
        """Return the age of the oldest live block that has this stamp or a later one."""
        return 0

    def blocks_from(self, is_wanted: Callable[[Stack], bool]) -> list[Block]:
        """Return the live blocks of some stacks. Those that were not traced have the empty one."""
        return [block for block in self.blocks() if is_wanted(block.stack)]

    def bytes_by_stack(self) -> dict[Stack, int]:
        totals: Counter[Stack] = Counter()
        for block in self.blocks():
            if block.stack:
                totals[block.stack] += block.size
        return totals

    def allocations(self) -> int | None:
        """Return a running count of allocations, where the probe keeps one."""
        return None

    def host_bytes(self) -> int:
        """Return how many of the live bytes lie in host memory."""
        return 0

    def other_counters(self) -> dict[str, int]:
        """Return further counters by series name. They are read less often than tensor bytes."""
        return {}

    def other_metrics(self) -> dict[str, int]:
        return {}

    def free_bytes(self) -> int | None:
        """Return the room that is left for tensors."""
        return available_bytes()

    def save_snapshot(self, path: Path) -> bool:
        """Write what PyTorch's memory viewer opens. Return whether the allocator had one to give."""
        return False

    def is_in_use(self) -> bool:
        """Say whether the process has touched the device at all."""
        return True

    def blind_spot(self) -> str | None:
        """Return why the counters cannot be trusted, if so."""
        return None

    def listening(self) -> contextlib.AbstractContextManager[None]:
        """Return the context that a measurement must run in."""
        return contextlib.nullcontext()

    def start_tracing(self) -> None:
        self._tracers += 1
        if self._tracers == 1:
            self._set_tracing(True)

    def stop_tracing(self) -> None:
        self._tracers -= 1
        if self._tracers == 0:
            self._set_tracing(False)


class Kind(Protocol):
    """The functions of a module that `DEVICE_KINDS` names."""

    def unavailable_reason(self) -> str | None:
        """Return why this process cannot have such devices, if so."""

    def devices(self) -> list[str]:
        """Return the names of the devices, without starting them. The current one comes first."""

    def register(self) -> None:
        """Do what torch needs before it can use them."""

    def is_started(self) -> bool:
        """Say whether they may hold tensors. It is asked on every step."""

    def new_probe(self, device: str) -> TensorProbe:
        """Return the probe of one device."""


class Meter:
    """One reader's view of a probe. A device has one peak counter, so each reading is shared out."""

    def __init__(self, probe: TensorProbe, *, reset_peak: bool = True) -> None:
        self.probe = probe
        self.resets_peak = reset_peak
        self._peak = self.highest = 0
        self._allocations, self._blind_readings = probe.allocations(), probe.blind_readings
        self.start = self.read()
        self.highest = self.start.live
        probe._meters.append(weakref.ref(self, probe._meters.remove))

    def saw_use(self) -> bool:
        """Say whether anything was allocated on the device between the meter's start and its last reading."""
        if not self.probe.is_in_use():
            return False
        allocations = self.probe.allocations()
        if allocations is not None and allocations != self._allocations:
            return True
        return self.highest > self.start.live or self.blind_spot() is not None

    def blind_spot(self) -> str | None:
        """Return why the readings so far cannot be trusted, if so."""
        was_blind = self.probe.blind_readings != self._blind_readings
        return self.probe.blind_spot() or (self.probe.BLIND if was_blind else None)

    def read(self) -> Reading:
        return Reading(*self.read_counters())

    def read_counters(self) -> Counters:
        live, peak, blocks = self.probe._take_reading(self.resets_peak)
        for reference in self.probe._meters:
            meter = reference()
            if meter is not None and peak > meter._peak:
                meter._peak = peak
        peak, self._peak = max(self._peak, live), 0
        if peak > self.highest:
            self.highest = peak
        return live, peak, blocks
