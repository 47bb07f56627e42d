"""Find the same content stored twice, within a checkpoint and across several."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from memleak.checkpoints.contents import Contents, Storage
from memleak.checkpoints.footprint import Footprint
from memleak.checkpoints.formats import opened
from memleak.checkpoints.gather import digest
from memleak.checkpoints.limits import excerpt
from memleak.model.results import Result, Table
from memleak.model.units import format_bytes

SMALLEST_BYTES = 64  # below this, counters and scalars are equal by chance
ROWS_SHOWN = 20


def _digest(storage: Storage) -> bytes:
    with opened(storage.path) as window:
        return digest(storage.open(window.file), Footprint(0, storage.nbytes))


class DuplicateFinder:
    """Remembers the storages of each checkpoint it is shown. One with a unique size is never read."""

    def __init__(self) -> None:
        self._unhashed: dict[int, Storage] = {}
        self._hashed: dict[int, dict[bytes, Storage]] = defaultdict(dict)

    def annotate(self, result: Result, contents: Contents) -> Result:
        """Add what repeats earlier content. It is no finding, since equal content can be legitimate."""
        pairs = [(storage, first) for storage in contents.storages if (first := self._original(storage))]
        total = sum(storage.nbytes for storage, _ in pairs)
        result = replace(result, metrics=result.metrics | {"duplicate_bytes": total})
        if not pairs:
            return result
        pairs.sort(key=lambda pair: -pair[0].nbytes)
        home, shown = Path(result.name), pairs[:ROWS_SHOWN]
        rows: list[list[str | int]] = [[_label(a, home), _label(b, home), a.nbytes] for a, b in shown]
        if rest := pairs[ROWS_SHOWN:]:
            rows.append([f"({len(rest):,} more)", "", sum(storage.nbytes for storage, _ in rest)])
        repeated = f"{format_bytes(total)} repeats content that is already stored."
        harmless = "frozen weights and fresh optimizer state can be equal without any mistake"
        note = f"{repeated} Cloning or casting each entry breaks ties; {harmless}."
        table = Table("Content stored twice", ["key", "same_as", "duplicate_bytes"], rows)
        return replace(result, notes=[*result.notes, note], tables=[*result.tables, table])

    def _original(self, storage: Storage) -> Storage | None:
        size = storage.nbytes
        if size < SMALLEST_BYTES:
            return None
        if size not in self._hashed and self._unhashed.setdefault(size, storage) is storage:
            return None
        known = self._hashed[size]
        if waiting := self._unhashed.pop(size, None):
            known[_digest(waiting)] = waiting
        first = known.setdefault(_digest(storage), storage)
        return None if first is storage else first


def _label(storage: Storage, home: Path) -> str:
    if storage.path == home:
        return storage.key
    return f"{storage.key} in {excerpt(storage.path.name if storage.path.parent == home else storage.path)}"
