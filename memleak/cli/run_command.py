"""`memleak run`: measure workloads and judge them."""

from pathlib import Path
from typing import Any

import click

from memleak.cli.options import capture_option, show_output_option, snapshot_option, with_settings
from memleak.cli.outputs import Outputs, with_outputs
from memleak.system.errors import UsageError


@click.command("run")
@click.argument("targets", metavar="TARGET...", nargs=-1)
@with_settings()
@snapshot_option
@capture_option
@show_output_option
@with_outputs
def command(
    targets: tuple[str, ...],
    flags: dict[str, Any],
    snapshot: str | None,
    capture: str | None,
    show_output: bool,
    outputs: Outputs,
) -> None:
    """Measure workloads and say whether they leak.

    A TARGET is a built-in scenario, a file, a folder or a module, and means all of its marked functions.
    TARGET:FUNCTION is that function alone, marked or not.
    """
    from memleak.analysis.limits import refuse_typos, require_measured
    from memleak.cli.supervising import protecting_files, supervising_workloads
    from memleak.emulator.choice import emulate_if_asked
    from memleak.settings import load_settings
    from memleak.supervisor.suite import find_workloads, run_workload

    configured = load_settings()
    refuse_typos(configured.updated(**flags).limits)
    if not targets and not configured.targets:
        raise UsageError("Name a TARGET, such as train.py:train. `memleak list` shows the built-in ones.")
    emulate_if_asked(configured, flags)
    results = []
    with (
        protecting_files(configured.updated(**flags)) as undo,
        supervising_workloads(show_output=show_output, capture=capture, undo=undo) as supervisor,
    ):
        workloads = find_workloads(supervisor, targets or configured.targets, configured, flags)
        paths = [Path(snapshot).absolute() if snapshot else None] * len(workloads)
        if len(workloads) > 1:
            paths = [path and path.with_stem(f"{path.stem}-{n}") for n, path in enumerate(paths, start=1)]
        for workload, path in zip(workloads, paths, strict=True):
            results += run_workload(supervisor, workload, snapshot=path, keeps_levels="json" in outputs.paths)
    outputs.finish(require_measured(results, flags["limits"]))
