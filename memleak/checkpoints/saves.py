"""The checkpoints that a workload saves: their size from save to save, and their bloat."""

import contextlib
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from memleak.checkpoints.formats import has_format
from memleak.checkpoints.inspection import inspect_folder, unread_results
from memleak.model.results import Result
from memleak.settings import Settings

_MAX_FAMILIES, _MAX_FINDINGS = 16, 10


class SaveWatcher:
    """Files whose paths differ only in their numbers are saves of one checkpoint."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes: dict[str, int] = {}
        self._newest = 0
        self._written_then: set[tuple[str, int]] = set()

    def read(self) -> dict[str, int]:
        """Return the size of the latest save of each checkpoint."""
        fresh: dict[str, int] = {}
        files = self._files()
        for modified, path, size in sorted(files, key=lambda file: -file[2]):
            # File times are coarse, so a file of the same time can still be new.
            is_unseen = modified == self._newest and (path, size) not in self._written_then
            is_new = modified > self._newest or is_unseen
            family = re.sub(r"\d+(\.\d+)?", "#", os.path.relpath(path, self._folder)) if is_new else None
            if family and family not in fresh and has_format(Path(path), "zip", "legacy", "safetensors"):
                fresh[family] = size
        self._newest = max((modified for modified, _, _ in files), default=0)
        self._written_then = {(path, size) for modified, path, size in files if modified == self._newest}
        for family, size in fresh.items():
            if family in self._sizes or len(self._sizes) < _MAX_FAMILIES:
                self._sizes[family] = size
        return self._sizes

    def _files(self) -> list[tuple[int, str, int]]:
        files = []
        for parent, _, names in os.walk(self._folder):
            for name in names:
                with contextlib.suppress(OSError):  # removed in the meantime
                    status = os.stat(path := os.path.join(parent, name))
                    files.append((status.st_mtime_ns, path, status.st_size))
        return files


def with_saved_checkpoints(draft: Result, folder: Path, settings: Settings) -> tuple[Result, list[str]]:
    """Return the draft with the metrics and the bloat of what was saved in `folder`, and any doubts."""
    results, metrics, bloated, notes = inspect_folder(folder, settings), Counter(draft.metrics), [], []
    for result in results:
        name = Path(result.name).relative_to(folder) if Path(result.name) != folder else folder.name
        metrics.update(result.metrics)
        for finding in result.findings:  # the folder is temporary, so its path would be of no use
            hint = finding.hint and finding.hint.replace(result.name, str(name))
            bloated.append(replace(finding, message=f"{name}: {finding.message}", hint=hint))
        notes = [f"{name}: {note}" for note in result.notes]  # of the last one alone
    if len(bloated) > _MAX_FINDINGS:
        notes.append(f"{len(bloated) - _MAX_FINDINGS:,} more checkpoints are bloated.")
    unread = unread_results(folder)
    notes += [f"{os.path.relpath(one.name, folder)}: {one.reason}" for one in unread[:_MAX_FINDINGS]]
    if len(unread) > _MAX_FINDINGS:
        notes.append(f"{len(unread) - _MAX_FINDINGS:,} more were not read. `memleak inspect` names them all.")
    doubts = [f"A checkpoint could not be inspected: {one.reason}" for one in results if one.bad_input]
    findings = draft.findings + bloated[:_MAX_FINDINGS]
    return replace(draft, metrics=dict(metrics), findings=findings, notes=draft.notes + notes), doubts
