"""Check memleak against the released libraries: what `make upstream` runs."""

import sys

import click
from claims import CLAIMS
from environments import NotShown, prepare_today
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice(list(CLAIMS)))
def main(rows: tuple[str, ...]) -> None:
    """Install the releases under .envs/ and check the given rows, or all. Exit 1 if one does not hold."""
    try:
        prepare_today()
    except (NotShown, OSError) as error:
        raise click.ClickException(str(error)) from None
    table = Table("Library", "Holds", Column("Measured", overflow="fold"), show_lines=True)
    all_hold = True
    for row in rows or CLAIMS:
        library, check = CLAIMS[row]
        try:
            table.add_row(library, Text("yes", "green"), Text(check()))
        except NotShown as error:
            table.add_row(library, Text("NO", "bold red"), Text(str(error)))
            all_hold = False
    Console().print(table)
    sys.exit(0 if all_hold else 1)


if __name__ == "__main__":
    main()
