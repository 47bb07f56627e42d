"""Inspect checkpoints without loading them: the one entry for the command, the runner and the markers."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from memleak.checkpoints.bloat import judge
from memleak.checkpoints.discovery import Checkpoint, checkpoints_at, checkpoints_below
from memleak.checkpoints.duplicates import DuplicateFinder
from memleak.checkpoints.limits import reading
from memleak.checkpoints.lookalikes import unread_below
from memleak.model.results import UNDECIDED, Result, decide
from memleak.settings import Settings, load_settings
from memleak.system.errors import UsageError
from memleak.system.garbage import collector_paused


def inspect_checkpoint(
    path: str | os.PathLike[str],
    *,
    max_waste_share: str | None = None,
    max_waste_bytes: int | str | None = None,
    duplicates: bool = False,
) -> Result:
    """Measure the bloat in a checkpoint file or folder, without loading it or running its code.

    It fails when the waste is over both `max_waste_share` (such as "10%") and `max_waste_bytes` (such as
    "64KiB"), which default to `[tool.memleak]`. `duplicates` also hashes the data. Several checkpoints
    in one folder are judged one by one and added up. Unreadable input raises `UsageError`.
    """
    if not isinstance(path, str | os.PathLike):
        given = type(path).__name__
        raise UsageError(f"inspect_checkpoint takes the path of a saved checkpoint, not a {given}.")
    settings = load_settings().updated(max_waste_share=max_waste_share, max_waste_bytes=max_waste_bytes)
    finder = DuplicateFinder() if duplicates else None
    results = [_inspect(checkpoint, settings, finder) for checkpoint in checkpoints_at(Path(path))]
    result = results[0] if len(results) == 1 else decide(_added_up(os.fspath(path), results))
    unread = [f"{one.name}: {one.reason}" for one in unread_results(Path(path))]
    return replace(result, notes=result.notes + unread)


def inspect_folder(folder: Path, settings: Settings) -> list[Result]:
    """Return a result for each checkpoint below the folder. An unreadable one gives an error result."""
    return inspect_each(checkpoints_below(folder), settings)


def inspect_each(
    checkpoints: Iterable[Checkpoint], settings: Settings, finder: DuplicateFinder | None = None
) -> list[Result]:
    results = []
    for checkpoint in checkpoints:
        try:
            results.append(_inspect(checkpoint, settings, finder))
        except UsageError as error:
            results.append(unreadable_result(checkpoint.path, error))
    return results


def unreadable_result(path: Path, error: UsageError) -> Result:
    return Result(name=str(path), verdict="error", bad_input=True, reason=str(error))


def unread_results(folder: Path) -> list[Result]:
    """Return a skipped result for each thing below a folder that looks like a checkpoint and is not read."""
    reason = "It looks like a checkpoint and was not read: {}."
    return [Result(str(path), "skipped", reason=reason.format(cause)) for path, cause in unread_below(folder)]


def _inspect(checkpoint: Checkpoint, settings: Settings, finder: DuplicateFinder | None) -> Result:
    with reading(checkpoint.path), collector_paused():
        contents = checkpoint.read()
        result = judge(checkpoint.path, contents, settings)
    return finder.annotate(result, contents) if finder else result


def _added_up(name: str, results: list[Result]) -> Result:
    metrics = {metric: sum(one.metrics[metric] for one in results) for metric in results[0].metrics}
    findings = [
        replace(each, message=f"{one.name}: {each.message}") for one in results for each in one.findings
    ]
    notes = [f"{one.name}: {note}" for one in results for note in one.notes]
    tables = [replace(table, title=f"{one.name}: {table.title}") for one in results for table in one.tables]
    return Result(name, UNDECIDED, metrics=metrics, findings=findings, notes=notes, tables=tables)
