"""Compare the emulator with peaks that were published from real cards, and write the scoreboard."""

import sys

import click
from environments import NotShown
from scoreboard import report, results, running, tables


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(tables.NAMES))
@click.option("--rows", "part", default="", metavar="TEXT", help="Run only the rows with this in their name.")
@click.option("--quick", is_flag=True, help="Run the rows that CI runs, and change no file.")
def main(names: tuple[str, ...], part: str, quick: bool) -> None:
    count = unexplained = 0
    for table in map(tables.load, names or tables.NAMES):
        rows = [row for row in table.rows() if part in row.name and (row.run.quick or not quick)]
        for row, peak in running.measure(table, rows) if rows else ():
            misses = table.misses(row, peak)
            remark = f"misses: {row.run.cause or 'NO CAUSE IS KNOWN'}" if misses else ""
            click.echo(
                f"{row.error(peak):+9.3%} {peak - row.real:+15,} B  {table.title}: {row.name}  {remark}"
            )
            count, unexplained = count + 1, unexplained + (misses and not row.run.cause)
            if not quick:
                results.record(table, row, peak)
    if not count:
        raise click.UsageError("No row was chosen.")
    click.echo(f"{count} rows ran on the emulator. {unexplained} miss with no known cause.")
    if not quick:
        report.write()
    sys.exit(bool(unexplained))


if __name__ == "__main__":
    try:
        main()
    except NotShown as error:
        sys.exit(str(error))
