"""`memleak run`: measure workloads and judge them."""

from pathlib import Path
from typing import Any

import click

from memleak.cli.options import capture_option, show_output_option, snapshot_option, with_settings
from memleak.cli.outputs import Outputs, with_outputs
from memleak.model.errors import UsageError
from memleak.model.files import require_writable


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

    A TARGET is a built-in scenario, a file, a folder or a module, and stands for all its marked functions.
    TARGET:FUNCTION is that function alone, marked or not.
    """
    from memleak.analysis.limits import refuse_typos, require_measured
    from memleak.cli.supervising import supervising_workloads
    from memleak.emulator.choice import emulate_if_asked
    from memleak.runner.suite import find_workloads, run_workload
    from memleak.settings import load_settings

    configured = load_settings()
    refuse_typos(configured.updated(**flags).limits)
    if not targets and not configured.targets:
        raise UsageError("Name a TARGET, such as train.py:train. `memleak list` shows the built-in ones.")
    if snapshot:
        require_writable(Path(snapshot))
    emulate_if_asked(configured, flags)
    results = []
    with supervising_workloads(show_output=show_output, capture=capture) as supervisor:
        workloads = find_workloads(supervisor, targets or configured.targets, configured, flags)
        for number, workload in enumerate(workloads, start=1):
            path = Path(snapshot).absolute() if snapshot else None
            if path and len(workloads) > 1:
                path = path.with_stem(f"{path.stem}-{number}")
            results += run_workload(supervisor, workload, snapshot=path)
    outputs.finish(require_measured(results, flags["limits"]))
