"""`memleak gate`: compare workloads with a committed baseline."""

import os
import shlex
from pathlib import Path
from typing import Any

import click

from memleak.cli.options import as_arguments, parse_pairs, show_output_option, with_settings
from memleak.cli.outputs import Outputs, with_outputs
from memleak.cli.streams import echo
from memleak.system.errors import UsageError
from memleak.system.outputs import require_output
from memleak.system.text import printable


@click.command("gate")
@click.argument("targets", metavar="[TARGET]...", nargs=-1)
@click.option("--baseline", metavar="FILE", help="[default: memleak-baseline.json]")
@click.option("--update", is_flag=True, help="Record the workloads that pass, and keep the other entries.")
@click.option("--prune", is_flag=True, help="With --update, drop the workloads that are no longer found.")
@click.option(
    "--script",
    multiple=True,
    metavar="NAME=COMMAND",
    help="A script to run, e.g. tune='train.py --epochs 1'.",
)
@click.option("--tolerance", multiple=True, metavar="[METRIC=]MARGIN", help="[default: 5%,4KiB]")
@click.option("--compare-emulated", is_flag=True, help="Compare across real and emulated cards.")
@with_settings()
@show_output_option
@with_outputs
def command(
    targets: tuple[str, ...],
    baseline: str | None,
    update: bool,
    prune: bool,
    script: tuple[str, ...],
    tolerance: tuple[str, ...],
    compare_emulated: bool,
    flags: dict[str, Any],
    show_output: bool,
    outputs: Outputs,
) -> None:
    """Run workloads and scripts, and compare their memory with a baseline.

    A TARGET is as for `memleak run`, or the name of a script. Without any, it takes `targets` and `scripts`
    from [tool.memleak] in pyproject.toml.
    """
    from memleak.analysis.limits import refuse_typos, require_measured
    from memleak.cli.supervising import protecting_files, supervising_workloads
    from memleak.emulator.choice import emulate_if_asked
    from memleak.gate import gating
    from memleak.gate.baselines import load_baseline, update_baseline
    from memleak.gate.comparison import Comparison
    from memleak.gate.missing import missing_entries, result_for
    from memleak.gate.scripts import ScriptTarget
    from memleak.model.environment import torch_version
    from memleak.model.results import Result
    from memleak.settings import load_settings, project_folder
    from memleak.supervisor.suite import find_workloads

    margins = parse_pairs("tolerance", [item if "=" in item else f"default={item}" for item in tolerance])
    typed = parse_pairs("script", script)
    configured = load_settings().updated(baseline=baseline, tolerance=margins, scripts=typed)
    settings = configured.updated(**flags)
    refuse_typos([*settings.limits, *settings.tolerance])
    if prune and not update:
        raise UsageError("--prune changes the baseline, so it needs --update.")
    named = [*targets, *typed]
    if not (chosen := dict.fromkeys(named or [*configured.targets, *configured.scripts])):
        raise UsageError("Name a TARGET, or list them as `targets` under [tool.memleak] in pyproject.toml.")
    path = Path(configured.baseline)
    arguments = as_arguments(flags | {"baseline": baseline, "script": script})
    update_command = shlex.join(["memleak", "gate", "--update", *arguments, *targets])
    known = load_baseline(path, None if update else update_command)
    across_cards = compare_emulated or configured.compare_emulated
    comparison = Comparison(known, configured.tolerance, torch_version(), update_command, across_cards)
    if update:
        require_output(path, "baseline", outputs.files)
    emulate_if_asked(configured, flags)
    scripts = [
        ScriptTarget(
            name, words, Path.cwd() if name in typed else project_folder(), settings, [*flags["limits"]]
        )
        for name, words in configured.scripts.items()
        if name in chosen
    ]
    others = [name for name in chosen if name not in configured.scripts]
    # A script that found its last run's checkpoint would resume from it.
    with (
        protecting_files(settings, always=bool(scripts)) as undo,
        supervising_workloads(show_output=show_output, capture=None, undo=undo) as supervisor,
    ):
        found: list[gating.Target | Result] = [
            *find_workloads(supervisor, others, configured, flags),
            *scripts,
        ]
        if update:
            results, entries = gating.measure(supervisor, found)
        else:
            results = [one for each in found for one in gating.compare(supervisor, each, comparison, flags)]
    keys = [one.key for one in found if not isinstance(one, Result)]
    is_known = len(keys) == len(found)  # a file that could not be imported may still have its workloads
    missing = (
        missing_entries(known, keys + [one.name for one in results], others if named else None, results)
        if is_known
        else []
    )
    lost = dict.fromkeys(key for key, _ in missing)
    if update:
        if entries or (prune and missing):
            update_baseline(path, entries, missing if prune else [])
        echo(f"Recorded {len(entries)} of {len(results)} results in {os.path.relpath(path)}.", err=True)
        for key in map(printable, lost):
            echo(f"Dropped {key}." if prune else f"{key} is no longer found. --prune drops it.", err=True)
    else:
        results += [result_for(key, update_command) for key in lost]
    outputs.finish(require_measured(results, flags["limits"]))
