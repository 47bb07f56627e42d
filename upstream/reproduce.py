"""Check memleak against the released libraries: what `make upstream` runs."""

from functools import partial

import click
from checks import show_table
from claims import CLAIMS, FAULTS


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice(list(CLAIMS)))
@click.option("--gpu", metavar="CARD", help="Check the faults on this emulated card.")
def main(rows: tuple[str, ...], gpu: str | None) -> None:
    """Install the releases under .envs/ and check the given rows, or all. Exit 1 if one does not hold."""
    claims = FAULTS if gpu else CLAIMS
    if others := sorted(set(rows) - set(claims)):
        raise click.UsageError(f"`make libraries` checks {others[0]} on the emulated card.")
    show_table((claims[row][0], partial(claims[row][1], gpu)) for row in rows or claims)


if __name__ == "__main__":
    main()
