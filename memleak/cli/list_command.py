"""`memleak list`: show the built-in scenarios."""

import shutil
import textwrap

import click

from memleak.cli.streams import echo


@click.command("list")
def command() -> None:
    """Show the built-in scenarios."""
    from memleak.targets import built_ins, summary_of

    width = min(shutil.get_terminal_size().columns, 110)
    for name, path in built_ins().items():
        summary, functions = summary_of(path)
        echo(f"{click.style(name, bold=True)}  ({', '.join(functions)})")
        echo(textwrap.fill(summary, width, initial_indent="    ", subsequent_indent="    "))
    echo("\nRun a scenario with `memleak run NAME`, or one function with `memleak run NAME:FUNCTION`.")
