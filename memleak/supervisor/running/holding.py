"""Asks a running process who holds its tensors."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import cast

from memleak.capture.orders import Action, Order
from memleak.model.results import Result
from memleak.supervisor.running.asking import ask
from memleak.supervisor.running.target import describe, find_target, with_torch_below


def holders_in(pid: int) -> list[Result]:
    """Return a result for each device."""
    process = find_target(pid)
    notes = []
    if below := with_torch_below(process):
        notes.append(f"These child processes use torch too, and are not included: {describe(below)}.")
    with tempfile.TemporaryDirectory(prefix="memleak-") as scratch:
        reply = ask(process, Order(Action.HOLDERS), Path(scratch), lambda: time.sleep(0.01))
    first, *rest = cast(list[Result], reply)
    return [replace(first, notes=[*first.notes, *notes]), *rest]
