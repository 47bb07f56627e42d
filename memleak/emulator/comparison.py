"""Runs workloads on this machine's GPU and on its emulation, and judges the difference."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from memleak.emulator.launch import Emulation, card_environment, current_emulation, environment_for
from memleak.model.results import UNDECIDED, Finding, Result, decide
from memleak.system.errors import UsageError

WORKLOADS = (
    "mlp", "mixed_precision", "checkpointing", "transformer", "attention", "cross_entropy", "embedding",
    "convolutions", "growing_cache", "varying_shapes", "sorting", "graph",
)  # fmt: skip
_TOLERANCES = {"peak": 0.002, "allocated": 0.002, "reserved": 0.01}  # those of the public recordings
_SECONDS = 300


class _Failed(Exception):
    """A workload's process gave no figures."""


def compare_with_card(names: tuple[str, ...] = WORKLOADS) -> Iterator[Result]:
    """Each run has a process of its own, so that none inherits another's cache."""
    try:
        card = _run("card", os.environ)
    except _Failed as error:
        raise UsageError(f"Cannot read this machine's GPU: {error}") from None
    if not card:
        raise UsageError("--compare needs a GPU to compare the emulator with, and torch finds none.")
    emulation = Emulation("h100", gpus=1)  # all that tells one card from another is then replaced
    emulated = environment_for(emulation, os.environ) | card_environment(replace(emulation.card, **card))
    for name in names:
        draft = Result(name, UNDECIDED, device="cuda:0", gpu=card["product"])
        try:
            yield judge_difference(draft, _run(name, os.environ), _run(name, emulated))
        except _Failed as error:
            yield replace(draft, verdict="error", reason=f"The workload ended with: {error}")


def _run(name: str, environment: Mapping[str, str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "memleak.emulator.compared_workloads", name]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise _Failed(f"no answer in {_SECONDS} s") from None
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "Error" in line]
        raise _Failed(errors[-1] if errors else f"exit code {done.returncode}")
    figures: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return figures


def judge_difference(draft: Result, real: Mapping[str, int], emulated: Mapping[str, int]) -> Result:
    """A peak may also be off by the `margin` that the emulator gives for cuDNN's workspace."""
    metrics, notes, findings = dict[str, float](peak_bytes=real["peak"]), [], []
    for figure, share in _TOLERANCES.items():
        difference = emulated[figure] - real[figure]
        allowed = share * real[figure] + emulated["margin"] * (figure != "allocated")
        metrics[f"{figure}_error"] = error = difference / max(real[figure], 1)
        notes.append(
            f"{figure}: {real[figure]:,} B on the card, {emulated[figure]:,} B emulated, {error:+.2%}"
        )
        if abs(difference) > allowed:
            message = f"The {figure} bytes are off by {difference:+,} B, and {allowed:,.0f} B is allowed."
            findings.append(Finding("limit", message, metric=f"{figure}_error", value=error))
    doubt = "This GPU is itself emulated, so the comparison proves nothing." if current_emulation() else None
    return decide(replace(draft, metrics=metrics, notes=notes, findings=findings), doubt=doubt)
