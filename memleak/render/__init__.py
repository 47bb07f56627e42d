"""Renderers read a Report and nothing else."""

import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

from memleak.model.documents import dump_report
from memleak.model.errors import UsageError
from memleak.model.files import write_text
from memleak.model.results import Report


def write_reports(report: Report, paths: Mapping[str, str]) -> None:
    """Write the report in each format (json, junit, markdown or html) to its path, or `-`."""
    failures = []
    for name, path in paths.items():
        render = dump_report if name == "json" else import_module(f"memleak.render.{name}").render
        text = render(report)
        if path == "-":
            sys.stdout.flush()
            sys.stdout.buffer.write(text.encode("utf-8", "backslashreplace"))
            sys.stdout.buffer.flush()
        else:
            try:
                write_text(Path(path), text)
            except UsageError as error:  # the others may be on a disk that has room
                failures.append(str(error))
    if failures:
        raise UsageError(" ".join(failures))
