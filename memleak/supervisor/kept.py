"""The folder that `--capture` names, with one folder in it for each rank of each job."""

import itertools
import re
from pathlib import Path

from memleak.analysis.limits import require_measured
from memleak.analysis.programs import reported
from memleak.analysis.ranks import merge
from memleak.capture.folder import MAIN, Folder
from memleak.model.results import Report
from memleak.supervisor.judging import judge_folder
from memleak.system.errors import UsageError
from memleak.system.files import require_writable


def require_unused(root: Path, rank: int | None) -> Path:
    """Return the folder as an absolute path, unless this rank's captures would mix with earlier ones."""
    require_writable(root / MAIN)
    # Under torchrun the other ranks of this very job may be there already.
    ranks = r"\d+" if rank is None else rank
    if any(re.fullmatch(rf"\d+(-rank{ranks})?", path.name) for path in root.iterdir()):
        raise UsageError(f"{root} has the captures of an earlier run. Remove them, or name another folder.")
    return root.absolute()


def judge_kept(root: Path) -> Report:
    """Judge the captures below a folder, or in it, as they are now."""
    paths = [main.parent for main in [*root.glob(MAIN)] or root.glob(f"*/{MAIN}")]
    if not paths:
        raise UsageError(f"{root} has no captures. `memleak watch --capture DIR` keeps them.")
    paths.sort(key=lambda path: list(map(int, re.findall(r"\d+", path.name))))
    results = []
    for _, ranks in itertools.groupby(paths, key=lambda path: path.name.partition("-")[0]):
        roots = [*map(Folder, ranks)]
        folders = [*roots, *(program for one in roots for program in one.programs())]
        processes = [judge_folder(folder, folder.read_ending()) for folder in folders]
        plan = processes[0].recording.plan
        results += merge(reported(processes), plan)
    return Report(plan.environment, require_measured(results, plan.shared_limits))
