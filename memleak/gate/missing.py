"""Finds the workloads that a baseline has and the targets no longer do."""

import os
import re
from collections.abc import Collection, Sequence

from memleak.emulator.launch import emulated_card
from memleak.gate.comparison import Comparison
from memleak.model.results import UNDECIDED, Result, decide
from memleak.supervisor.suite import key_of_path


def missing_keys(comparison: Comparison, found: Collection[str], targets: Sequence[str] | None) -> list[str]:
    """Return them by key. Where `targets` were named, other files' workloads are not expected."""
    starts = ("",) if targets is None else tuple(start for target in targets for start in _starts_of(target))
    return [
        key
        for key in comparison.baseline.workloads
        if key.startswith(starts) and "::" not in key  # which is a test's
        if re.sub(r" \(rank \d+\)$", "", key) not in found and comparison.entries_for(key, emulated_card())
    ]


def _starts_of(target: str) -> list[str]:
    if os.path.isdir(target):
        return [f"{key_of_path(target)}/".removeprefix("./")]
    return [f"{key_of_path(target) if os.path.isfile(target) else target}:"]


def result_for(key: str, comparison: Comparison) -> Result:
    prune = comparison.update_command.replace("--update", "--update --prune", 1)
    problem = "It is in the baseline, but the targets no longer have it, as when it has lost its mark."
    return decide(Result(key, UNDECIDED), doubt=f"{problem} If that is intended, drop it with: {prune}")
