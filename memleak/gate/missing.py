"""Finds the workloads that a baseline has and the targets no longer do."""

import os
import re
from collections.abc import Collection, Sequence

from memleak.emulator.launch import emulated_card
from memleak.gate.baselines import Baseline, kind_of_result
from memleak.model.results import UNDECIDED, Result, decide
from memleak.supervisor.suite import key_of_path


def missing_entries(
    baseline: Baseline, found: Collection[str], targets: Sequence[str] | None, results: Sequence[Result]
) -> list[tuple[str, str]]:
    """Return them by key and kind, for the devices of these results and for the `targets`, if named."""
    card, kinds_run = emulated_card(), set(map(kind_of_result, results))
    return [
        (key, kind)
        for key, kinds in baseline.workloads.items()
        if "::" not in key and re.sub(r" \(rank \d+\)$", "", key) not in found  # the former is a test's
        if targets is None or any(_belongs_to(key, target) for target in targets)
        for kind, entry in kinds.items()
        if entry.gpu == card and (card or kind in kinds_run)
    ]


def _belongs_to(key: str, target: str) -> bool:
    place = key.rpartition(":")[0]
    if os.path.isdir(target):
        return place.endswith(".py") and place.startswith(f"{key_of_path(target)}/".removeprefix("./"))
    return place == (key_of_path(target) if os.path.isfile(target) else target)


def result_for(key: str, update_command: str) -> Result:
    prune = update_command.replace("--update", "--update --prune", 1)
    problem = "It is in the baseline, but was not found in the targets. Its decorator may have been removed."
    return decide(Result(key, UNDECIDED), doubt=f"{problem} If that is intended, drop it with: {prune}")
