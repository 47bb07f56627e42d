"""Renderers read a Report and nothing else."""

from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path

import click

from memleak.model.documents import dump_report
from memleak.model.results import Report
from memleak.render.paths import Shortener
from memleak.system.errors import UsageError
from memleak.system.files import write_text
from memleak.system.outputs import is_job_summary, require_output
from memleak.system.text import without_commands


def write_reports(
    report: Report, paths: Mapping[str, str], echo: Callable[[bytes], None] = click.echo
) -> None:
    """Write the report in each format (json, junit, markdown or html) to its path, or `-`."""
    failures, report = [], Shortener().apply(report) if paths else report
    for name, path in paths.items():
        render = dump_report if name == "json" else import_module(f"memleak.render.{name}").render
        text = without_commands(render(report))
        if path == "-":
            echo(text.encode("utf-8", "backslashreplace"))
        else:
            try:
                require_output(Path(path), name)  # again, since the program may have written there
                write_text(Path(path), text, appends=name == "markdown" and is_job_summary(Path(path)))
            except UsageError as error:  # the others may be on a disk that has room
                failures.append(str(error))
    if failures:
        raise UsageError(" ".join(failures))
