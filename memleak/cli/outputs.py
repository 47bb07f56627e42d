"""The report options that every command with results shares."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import click

from memleak.errors import UsageError
from memleak.files import require_writable

_FORMATS = {
    "json": "JSON",
    "junit": "JUnit XML",
    "markdown": "Markdown",
    "html": "a self-contained HTML page",
}


@dataclass(frozen=True)
class Outputs:
    """Where reports go: format name to path, with `-` for standard output."""

    paths: dict[str, str]

    @property
    def takes_stdout(self) -> bool:
        return "-" in self.paths.values()

    def validate(self) -> None:
        places = [path if path == "-" else Path(path).resolve() for path in self.paths.values()]
        for name, path in self.paths.items():
            if places.count(path if path == "-" else Path(path).resolve()) > 1:
                raise UsageError(f"--{name} and another report both go to {path!r}.")
            if path != "-":
                require_writable(Path(path))

    def finish(self, results: Sequence[Any], environment: dict[str, str] | None = None) -> NoReturn:
        """Show and write the results, then exit with their code."""
        from memleak.environment import describe_environment
        from memleak.render import terminal, write_reports
        from memleak.results import Report, exit_code

        report = Report(describe_environment() if environment is None else environment, list(results))
        terminal.show(report, sys.stderr if self.takes_stdout else sys.stdout)
        write_reports(report, self.paths)
        sys.exit(exit_code(report.results))


def with_outputs(function: Callable[..., None]) -> Callable[..., None]:
    """Add the report options to a command, which receives them as one validated `outputs`."""

    @functools.wraps(function)
    def command(**options: Any) -> None:
        given = {name: options.pop(name) for name in _FORMATS}
        outputs = Outputs({name: path for name, path in given.items() if path is not None})
        outputs.validate()
        function(outputs=outputs, **options)

    decorated: Callable[..., None] = command
    for name, label in reversed(_FORMATS.items()):
        option = click.option(f"--{name}", metavar="FILE", help=f"Write {label}; - is standard output.")
        decorated = option(decorated)
    return decorated
