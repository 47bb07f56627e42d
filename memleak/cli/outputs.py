"""The report options that every command with results shares."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TextIO

from memleak.cli.options import check_output, output_option, with_options
from memleak.model.results import Report, Result, exit_code
from memleak.system.errors import UsageError

_FORMATS = {"json": "JSON", "junit": "JUnit XML", "markdown": "Markdown", "html": "a standalone HTML page"}


@dataclass(frozen=True)
class Outputs:
    """Where reports go: format name to path, with `-` for standard output."""

    paths: dict[str, str]

    @property
    def takes_stdout(self) -> bool:
        return "-" in self.paths.values()

    @property
    def files(self) -> list[Path]:
        return [Path(path) for path in self.paths.values() if path != "-"]

    def write(
        self,
        results: Sequence[Result],
        environment: dict[str, str] | None = None,
        terminal: TextIO | None = None,
        shown: Sequence[Result] | None = None,
    ) -> int:
        """Show and write the results, and return their exit code. The terminal may be `shown` less."""
        from memleak.model.environment import describe_environment
        from memleak.render import write_reports
        from memleak.render.terminal import show

        report = Report(describe_environment() if environment is None else environment, list(results))
        try:
            with contextlib.suppress(OSError):  # the terminal has hung up
                show(
                    Report(report.environment, list(shown or results)),
                    terminal or (sys.stderr if self.takes_stdout else sys.stdout),
                )
        finally:  # a closed pipe must not cost the files
            write_reports(report, self.paths)
        return exit_code(report.results)

    def finish(self, results: Sequence[Result], environment: dict[str, str] | None = None) -> NoReturn:
        sys.exit(self.write(results, environment))


def with_outputs(function: Callable[..., None]) -> Callable[..., None]:
    """Add the report options to a command, which receives them as one validated `outputs`."""

    @functools.wraps(function)
    def command(**options: Any) -> None:
        given = {name: options.pop(name) for name in _FORMATS}
        outputs = Outputs({name: path for name, path in given.items() if path is not None})
        if list(given.values()).count("-") > 1:
            raise UsageError("Two reports both go to '-'. Standard output takes only one.")
        for name in outputs.paths:
            check_output(name, given[name], among=True)
        function(outputs=outputs, **options)

    helps = {name: f"Write {label}; - is standard output." for name, label in _FORMATS.items()}
    return with_options(command, {name: output_option(name, text) for name, text in helps.items()})
