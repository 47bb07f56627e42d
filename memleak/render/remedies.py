"""The remedies of `fit` and its plan, as a table and in words."""

from memleak.model.remedies import Change
from memleak.model.results import Result
from memleak.model.units import format_bytes
from memleak.render.grids import Column, Grid
from memleak.system.text import listed, printable


def changes_of(result: Result) -> list[tuple[str, Change]]:
    """Return each remedy under its label, and then the plan if it is none of them alone."""
    named: list[tuple[str, Change]] = [(one.name, one) for one in result.remedies]
    if result.plan and len(result.plan.names) > 1:
        named.append((" + ".join(result.plan.names), result.plan))
    return [(printable(name) + f" on {one.cards} cards" * (one.cards > 1), one) for name, one in named]


def remedies_grid(result: Result) -> Grid:
    labels, changes = zip(*changes_of(result), strict=True)
    largest = ["" if one.largest_fit is None else f"{one.largest_fit:,}" for one in changes]
    lines = [printable(one.how) for one in result.remedies]
    columns = [
        Column("remedy", list(labels)),
        Column("peak", [format_bytes(one.peak_bytes) for one in changes], numeric=True),
        Column("needs", [format_bytes(one.needed_bytes) for one in changes], numeric=True),
        Column("fits", ["yes" if one.fits else "no" for one in changes]),
        Column("largest fit", largest, numeric=True),
        Column("results", ["change" if one.changes_results else "same" for one in changes]),
        Column("how", lines + [""] * (len(changes) - len(lines))),
    ]
    return Grid([column for column in columns if any(column.cells)], "Remedies, each run on the emulator")


def describe_plan(result: Result) -> str | None:
    """Return a sentence, and below it the lines to write."""
    if plan := result.plan:
        results = "The results change." if plan.changes_results else "The results stay the same."
        size = format_bytes(plan.needed_bytes) + " of each card" * (plan.cards > 1)
        return f"With {listed(plan.names)} it fits, and needs {size}. {results}\n{plan.how}"
    is_needed = result.remedies and result.verdict == "fail"
    return "No combination that fits was found." if is_needed else None
