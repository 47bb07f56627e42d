"""`memleak list`: show the built-in scenarios."""

import shutil
import textwrap

import click


@click.command("list")
def command() -> None:
    """Show the built-in scenarios."""
    from memleak.targets import built_ins, summary_of

    width = min(shutil.get_terminal_size().columns, 110)
    for name, path in built_ins().items():
        summary, functions = summary_of(path)
        click.echo(f"{click.style(name, bold=True)}  ({', '.join(functions)})")
        click.echo(textwrap.fill(summary, width, initial_indent="    ", subsequent_indent="    "))
    click.echo("\nRun a scenario with `memleak run NAME`, or one function with `memleak run NAME:FUNCTION`.")
