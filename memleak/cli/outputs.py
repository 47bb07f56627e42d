"""The report options that every command with results shares."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from memleak.cli.options import VERBOSE, check_output, is_verbose, output_option, with_options
from memleak.cli.streams import echo, printing, wait_for_readers
from memleak.model import routine_notes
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
        err: bool = False,
        shown: Sequence[Result] | None = None,
    ) -> int:
        """Show and write the results, and return their exit code. The terminal may be `shown` less."""
        from memleak.model.environment import describe_environment
        from memleak.render import write_reports
        from memleak.render.terminal import show

        report = Report(describe_environment() if environment is None else environment, list(results))
        shown = [one if is_verbose() else _without_routine_notes(one) for one in shown or results]
        err = err or self.takes_stdout
        wait_for_readers()
        try:
            with printing(err=err):
                if terminal := sys.stderr if err else sys.stdout:
                    show(Report(report.environment, shown), terminal)
        finally:  # the files matter more
            write_reports(report, self.paths, functools.partial(echo, nl=False))
        return exit_code(report.results)

    def finish(self, results: Sequence[Result], environment: dict[str, str] | None = None) -> NoReturn:
        sys.exit(self.write(results, environment))


def _without_routine_notes(result: Result) -> Result:
    return replace(result, notes=[note for note in result.notes if not routine_notes.includes(note)])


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
    options = {name: output_option(name, text) for name, text in helps.items()}
    return with_options(command, options | {"verbose": VERBOSE})
