"""What a new process is told to do, and how it is reached."""

import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

STACK_SIGNAL = signal.SIGRTMAX - 1  # makes a process write where it is; programs use the lower ones
_ROOT = str(Path(__file__).parents[2])
# Finds memleak wherever it lies.
IMPORT_MEMLEAK = f"import sys; sys.path.append({_ROOT!r}); import memleak; sys.path.pop()"


@dataclass(frozen=True)
class Task:
    """A call for a new process to make."""

    function: str  # module:name
    arguments: tuple[Any, ...]
    environment: dict[str, str] = field(default_factory=dict)
