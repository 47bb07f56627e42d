"""`memleak gate`: compare workloads with a committed baseline."""

import os
import shlex
from pathlib import Path
from typing import Any

import click

from memleak.cli.options import as_arguments, parse_pairs, show_output_option, with_settings
from memleak.cli.outputs import Outputs, with_outputs
from memleak.system.errors import UsageError
from memleak.system.outputs import require_output


@click.command("gate")
@click.argument("targets", metavar="[TARGET]...", nargs=-1)
@click.option("--baseline", metavar="FILE", help="[default: memleak-baseline.json]")
@click.option("--update", is_flag=True, help="Record the workloads that pass, and keep the other entries.")
@click.option("--tolerance", multiple=True, metavar="[METRIC=]MARGIN", help="[default: 5%,4KiB]")
@click.option("--compare-emulated", is_flag=True, help="Compare across real and emulated cards.")
@with_settings()
@show_output_option
@with_outputs
def command(
    targets: tuple[str, ...],
    baseline: str | None,
    update: bool,
    tolerance: tuple[str, ...],
    compare_emulated: bool,
    flags: dict[str, Any],
    show_output: bool,
    outputs: Outputs,
) -> None:
    """Run workloads and compare their memory with a baseline.

    Without a TARGET it takes `targets` from [tool.memleak] in pyproject.toml.
    """
    from memleak.analysis.limits import refuse_typos, require_measured
    from memleak.cli.supervising import protecting_files, supervising_workloads
    from memleak.emulator.choice import emulate_if_asked
    from memleak.gate import gating
    from memleak.gate.baselines import Comparison, load_baseline
    from memleak.model.environment import torch_version
    from memleak.settings import load_settings
    from memleak.supervisor.suite import find_workloads

    margins = parse_pairs("tolerance", [item if "=" in item else f"default={item}" for item in tolerance])
    configured = load_settings().updated(baseline=baseline, tolerance=margins)
    refuse_typos([*configured.updated(**flags).limits, *configured.tolerance])
    if not targets and not configured.targets:
        raise UsageError("Name a TARGET, or list them as `targets` under [tool.memleak] in pyproject.toml.")
    path = Path(configured.baseline)
    arguments = as_arguments(flags | {"baseline": baseline})
    update_command = shlex.join(["memleak", "gate", "--update", *arguments, *targets])
    known = load_baseline(path, None if update else update_command)
    across_cards = compare_emulated or configured.compare_emulated
    comparison = Comparison(known, configured.tolerance, torch_version(), update_command, across_cards)
    if update:
        require_output(path, "baseline", outputs.files)
    emulate_if_asked(configured, flags)
    with (
        protecting_files(configured.updated(**flags)) as undo,
        supervising_workloads(show_output=show_output, capture=None, undo=undo) as supervisor,
    ):
        workloads = find_workloads(supervisor, targets or configured.targets, configured, flags)
        if update:
            results, recorded = gating.record(supervisor, workloads, path)
            click.echo(f"Recorded {recorded} of {len(results)} results in {os.path.relpath(path)}.", err=True)
        else:
            results = [r for each in workloads for r in gating.compare(supervisor, each, comparison, flags)]
    outputs.finish(require_measured(results, flags["limits"]))
