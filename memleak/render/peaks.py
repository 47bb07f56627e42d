"""A breakdown as finished text: a sentence, the module tree, and tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from memleak.model.breakdown import REST, Breakdown
from memleak.model.units import format_bytes
from memleak.render.grids import Column, Grid
from memleak.render.wording import MOST_ROWS, short_path
from memleak.system.text import printable

OWN = "(itself)"  # the row for what a module holds beside its children
_LEAST_SHARE = 0.02  # of the peak, for a module to have a row in a table
_MOST_SOURCE = 70
_PHASES = {
    "forward": " in the forward pass",
    "backward": " in the backward pass",
    "optimizer": " in the optimizer's step",
    "save": " while saving",
}
_SENTENCES = {
    "peak": "The peak of {size} is reached{phase}.",
    "setup": "The peak of set-up and warm-up, {size}, is reached{phase}.",
    "out-of-memory": "Memory ran out{phase}, with {size} in tensors.",
    "after-out-of-memory": "Memory ran out{phase}. Tensors of {size} were left.",
}
_RESERVED = {
    "cublas_workspaces": "cuBLAS workspaces",
    "gaps": "gaps between blocks",
    "empty_segments": "cached segments",
}


@dataclass
class Branch:
    """A module, with the bytes of all that is below it. Its children, if it has any, sum to those."""

    name: str
    bytes: int = 0
    children: list["Branch"] = field(default_factory=list)


def module_tree(breakdown: Breakdown) -> list[Branch]:
    """Return the top modules, largest first, and then the rest. Together they hold the whole peak."""
    root, rest = Branch(""), Branch(REST, breakdown.bytes)
    for row in (row for row in breakdown.modules if row.name != REST):
        branch = root
        rest.bytes -= row.bytes
        for name in printable(row.name).split(".", 32):
            if not any(child.name == name for child in branch.children):
                branch.children.append(Branch(name))
            branch = next(child for child in branch.children if child.name == name)
            branch.bytes += row.bytes
    return [*_tidied(root.children), *([rest] if rest.bytes else [])]


def _tidied(branches: list[Branch]) -> list[Branch]:
    """Sort them, give own bytes a row, and join a module that has none with its only child."""
    for branch in branches:
        own = branch.bytes - sum(child.bytes for child in branch.children)
        if branch.children and own:
            branch.children.append(Branch(OWN, own))
        branch.children = _tidied(branch.children)
        if [child.bytes for child in branch.children] == [branch.bytes]:
            (only,) = branch.children
            branch.name, branch.children = f"{branch.name}.{only.name}", only.children
    return sorted(branches, key=lambda branch: -branch.bytes)


def share_of(size: int, breakdown: Breakdown) -> str:
    return f"{size / breakdown.bytes:.1%}" if breakdown.bytes > 0 else ""


def sentence_of(breakdown: Breakdown) -> str:
    phase = _PHASES.get(breakdown.phase, "" if "memory" in breakdown.moment else " outside any model")
    sentence = _SENTENCES[breakdown.moment].format(size=format_bytes(breakdown.bytes), phase=phase)
    refused = breakdown.refused_bytes
    return f"{sentence} {format_bytes(refused)} more was requested." if refused else sentence


def reserved_of(breakdown: Breakdown) -> str:
    """Say what lies between the tensors and what CUDA's allocator has reserved."""
    parts = [
        f"{_RESERVED.get(name, printable(name))} {format_bytes(n)}"
        for name, n in breakdown.reserved.items()
        if n
    ]
    return f"{format_bytes(sum(breakdown.reserved.values()))}: {', '.join(parts)}" if parts else ""


def advice_of(breakdown: Breakdown) -> Iterator[str]:
    for advice in breakdown.advice:
        place = f" ({short_path(advice.file)}:{advice.line})" if advice.file else ""
        yield f"{printable(advice.message)} That saves about {format_bytes(advice.saves_bytes)}{place}."


def _grid(subject: str, rows: Sequence[tuple[str, int]], breakdown: Breakdown, *more: Column) -> Grid:
    names = Column(subject, [name for name, _ in rows])
    sizes = Column("bytes", [format_bytes(size) for _, size in rows], numeric=True)
    shares = Column("share", [share_of(size, breakdown) for _, size in rows], numeric=True)
    return Grid([names, sizes, shares, *more], f"By {subject}")


def category_grid(breakdown: Breakdown) -> Grid:
    return _grid(
        "category", [(printable(name), n) for name, n in breakdown.categories.items() if n], breakdown
    )


def module_grid(breakdown: Breakdown) -> Grid:
    least = max(1, _LEAST_SHARE * breakdown.bytes)

    def rows(branches: Sequence[Branch], total: int, indent: str) -> Iterator[tuple[str, int]]:
        shown = [branch for branch in branches if branch.name != REST and branch.bytes >= least]
        if all(branch.name == OWN for branch in shown):
            return
        for branch in shown:
            yield indent + branch.name, branch.bytes
            yield from rows(branch.children, branch.bytes, indent + "  ")
        if rest := total - sum(branch.bytes for branch in shown):
            yield indent + REST, rest

    return _grid("module", list(rows(module_tree(breakdown), breakdown.bytes, "")), breakdown)


def line_grid(breakdown: Breakdown) -> Grid:
    sites = [site for site in breakdown.sites if site.line][:MOST_ROWS]
    rows = [(f"{short_path(site.file)}:{site.line}", site.bytes) for site in sites]
    sources = [printable(site.source.expandtabs(4)) for site in sites]
    sources = [text if len(text) <= _MOST_SOURCE else f"{text[: _MOST_SOURCE - 3]}..." for text in sources]
    if sites and (rest := breakdown.bytes - sum(site.bytes for site in sites)):
        rows, sources = [*rows, (REST, rest)], [*sources, ""]
    return _grid("line", rows, breakdown, Column("source", sources))
