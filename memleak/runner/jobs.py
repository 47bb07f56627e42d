"""What the supervisor asks of a worker process, and the files through which it answers."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from memleak.runner.targets import Source
from memleak.settings import Settings
from memleak.workload import Mark

STACK_SIGNAL = signal.SIGUSR2  # makes a worker write where it is


@dataclass(frozen=True)
class Job:
    """Without a `function`, the worker only imports the source and lists what it selects."""

    folder: Path
    source: Source
    settings: Settings
    function: str | None = None
    mark: Mark = field(default_factory=Mark)
    # Further settings by kind of device, since only the worker finds out what `auto` means.
    by_device: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    snapshot: Path | None = None

    @property
    def name(self) -> str:
        function = self.function or self.source.function
        return f"{self.source.label}:{function}" if function else self.source.label

    @property
    def ranks(self) -> range:
        return range((self.settings.ranks or 1) if self.function else 1)

    @property
    def has_ranks(self) -> bool:
        return self.function is not None and self.settings.ranks is not None

    def file(self, what: str, rank: int = 0) -> Path:
        """`what` is board, answer, provisional, stack, pid, device or exit."""
        return self.folder / f"{what}-{rank}"
