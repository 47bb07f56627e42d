"""Runs a table's rows on the emulator."""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from environments import ENVS, ROOT, TORCH, NotShown, prepare
from scoreboard.tables import HERE, Row, Table

LOGS = ROOT / "reports" / "fidelity"


def _python_of(table: Table) -> Path:
    if not table.requirements:
        return Path(sys.executable)
    if table.torch:
        return prepare(f"fidelity-torch-{table.torch}", table.requirements, f"torch=={table.torch}")
    return prepare(f"fidelity-{table.name}", table.requirements, TORCH)


def _weights_of(config: str) -> Path:
    folder = ENVS / Path(config).stem
    command = [sys.executable, "-m", "memleak", "weights", HERE / config, folder]
    if not folder.exists() and subprocess.run(command).returncode:
        raise NotShown(f"memleak could not make weights from {config}.")
    return folder


def _peaks(table: Table, python: Path, rows: list[Row], rank: int) -> list[int]:
    """Run these rows in one process."""
    first = rows[0]
    options = ["--gpu", first.card, "--values", "none"]
    if first.run.world_size:
        options += ["--world-size", str(first.run.world_size), "--rank", str(rank)]
    program = [python, HERE / "programs" / table.program, json.dumps([row.settings for row in rows])]
    variables = os.environ | table.variables
    if table.weights:
        variables["WEIGHTS"] = str(_weights_of(table.weights))
    log = LOGS / (re.sub(r"\W+", "-", f"{table.name} {first.name} rank {rank}") + ".log")
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output, tempfile.TemporaryDirectory() as folder:
        command = [python, "-m", "memleak", "emulate", *options, *program]
        done = subprocess.run(command, cwd=folder, env=variables, stdout=output, stderr=output)
    peaks = [int(peak) for peak in re.findall(r"^peak: (\d+)$", log.read_text(), re.MULTILINE)]
    if done.returncode or len(peaks) != len(rows):
        raise NotShown(f"{table.program} exited with {done.returncode}. See {log.relative_to(ROOT)}.")
    return peaks


def measure(table: Table, rows: list[Row]) -> Iterator[tuple[Row, int]]:
    """Each row with its emulated peak, in bytes."""
    python, groups = _python_of(table), [[row] for row in rows]
    if table.rows_share_a_process:
        by_card = itertools.groupby(sorted(rows, key=lambda row: row.card), lambda row: row.card)
        groups = [list(group) for _, group in by_card]
    for group in groups:
        by_rank = [_peaks(table, python, group, rank) for rank in group[0].run.ranks]
        yield from zip(group, map(max, zip(*by_rank, strict=True)), strict=True)
