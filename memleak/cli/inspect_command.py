"""`memleak inspect`: measure bloat in checkpoints."""

import os
from pathlib import Path

import click

from memleak.cli.outputs import Outputs, with_outputs
from memleak.model.results import Result
from memleak.system.errors import UsageError


@click.command("inspect")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--max-waste-share", metavar="PERCENT", help="Allow this share of unused bytes.  [default: 10%]"
)
@click.option("--max-waste-bytes", metavar="SIZE", help="Allow this many unused bytes.  [default: 64KiB]")
@click.option("--duplicates", is_flag=True, help="Hash the data to find the same content stored twice.")
@click.option("--since", metavar="EARLIER", help="For a snapshot, show what grew since this one.")
@with_outputs
def command(
    paths: tuple[str, ...], duplicates: bool, since: str | None, outputs: Outputs, **thresholds: str | None
) -> None:
    """Measure bloat in checkpoints, or summarise CUDA snapshots.

    Each PATH is a file or a folder. A checkpoint fails when its waste is over both thresholds.
    """
    from memleak.checkpoints.discovery import checkpoints_at
    from memleak.checkpoints.duplicates import DuplicateFinder
    from memleak.checkpoints.formats import format_of
    from memleak.checkpoints.inspection import inspect_each, unread_results, unreadable_result
    from memleak.settings import load_settings

    settings = load_settings().updated(**thresholds)
    finder = DuplicateFinder() if duplicates else None
    seen: set[str] = set()  # keeps a glob over shards from repeating their checkpoint

    def inspect(path: Path) -> list[Result]:
        if path.is_file() and format_of(path) == "pickle" and not path.name.endswith(".metadata"):
            from memleak.snapshots.inspection import summarise

            return summarise(path, Path(since) if since else None)
        if since:
            raise UsageError(f"--since compares CUDA allocator snapshots, and {path} is not one.")
        fresh = [found for found in checkpoints_at(path) if os.path.abspath(found.path) not in seen]
        seen.update(os.path.abspath(found.path) for found in fresh)
        return inspect_each(fresh, settings, finder) + unread_results(path)

    results = []
    for path in map(Path, paths):
        try:
            results += inspect(path)
        except UsageError as error:
            results.append(unreadable_result(path, error))
    outputs.finish(results)
