"""Sums the blocks that are alive at a peak: by category, module and line, and up to what CUDA reserved."""

import linecache
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

from memleak.agent.diagnosis.breakdown.blocks import SortedBlock
from memleak.agent.diagnosis.breakdown.journal import Kind, Window
from memleak.model.breakdown import CATEGORIES, REST, Breakdown, ModuleBytes, Moment, Part
from memleak.model.places import shown_path
from memleak.model.site import Site
from memleak.system.stacks import Frame

T = TypeVar("T")
Key = tuple[str, str, Frame | None]  # a category, a module and a line
_MOST_MODULES, _MOST_LINES, _MOST_PARTS = 60, 30, 400


class Older(NamedTuple):
    """What a GPU held before the journal began."""

    tensors: int = 0
    workspaces: int = 0
    reserved: int = 0


def _largest(sizes: Mapping[T, int], most: int) -> list[tuple[T, int]]:
    """Ties go by name, so that two runs give the same rows."""
    rows = [(key, size) for key, size in sizes.items() if key and size > 0]
    return sorted(rows, key=lambda row: (-row[1], str(row[0])))[:most]


def line_of(frame: Frame | None, size: int) -> Site:
    if frame is None:
        return Site(REST, 0, size)
    file, line, function = frame
    return Site(shown_path(file), line, size, function, linecache.getline(file, line).strip()[:200])


def breakdown_of(sizes: Mapping[Key, int], phase: str, moment: Moment) -> Breakdown:
    total, categories = sum(sizes.values()), dict.fromkeys(CATEGORIES, 0)
    by_module: Counter[str] = Counter()
    by_line: Counter[Frame | None] = Counter()
    for (category, module, frame), size in sizes.items():
        categories[category] += size
        by_module[module] += size
        by_line[frame] += size
    modules = [ModuleBytes(*row) for row in _largest(by_module, _MOST_MODULES)]
    modules.append(ModuleBytes(REST, total - sum(row.bytes for row in modules)))
    sites = [line_of(*row) for row in _largest(by_line, _MOST_LINES)]
    sites.append(line_of(None, total - sum(row.bytes for row in sites)))
    return Breakdown(total, phase, categories, modules, sites, moment, parts_of(sizes))


def parts_of(sizes: Mapping[Key, int]) -> list[Part]:
    return [Part(key[0], key[1], line_of(key[2], size)) for key, size in _largest(sizes, _MOST_PARTS)]


def sizes_at(blocks: Iterable[SortedBlock], time: int) -> Counter[Key]:
    sizes: Counter[Key] = Counter()
    for block in blocks:
        if block.is_alive(time):
            sizes[block.category, block.module, block.maker.frame] += block.size
    return sizes


def reserved_at(window: Window, time: int, older: Older) -> dict[str, int]:
    """Return the parts of what the allocator had reserved."""
    alive = [entry for entry in window.entries if entry.born <= time < entry.died]
    tensors, workspaces, segments = ([entry for entry in alive if entry.kind == kind] for kind in Kind)
    parts = {
        "tensors": older.tensors + sum(entry.size for entry in tensors),
        "cublas_workspaces": older.workspaces + sum(entry.size for entry in workspaces),
        "rounding": sum(entry.padding for entry in tensors),
    }
    unused = older.reserved + sum(entry.size for entry in segments) - sum(parts.values())
    if older.reserved or any(entry.size < 0 for entry in segments):  # not every segment is known
        return parts | {"unused": unused}
    starts = sorted(entry.address for entry in (*tensors, *workspaces))
    spans = sorted((entry.address, entry.address + entry.size) for entry in segments)
    empty = sum(end - start for start, end in spans if bisect_left(starts, start) == bisect_left(starts, end))
    return parts | {"gaps": unused - empty, "empty_segments": empty}
