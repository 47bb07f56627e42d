"""Judge a checkpoint's contents, and explain where its bytes are."""

import heapq
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from memleak.checkpoints.contents import Contents, Storage
from memleak.checkpoints.footprint import Counter, Footprint, footprint_of
from memleak.checkpoints.limits import excerpt
from memleak.model.results import UNDECIDED, Finding, Result, Table, decide
from memleak.model.units import format_bytes
from memleak.settings import Settings

WORST_SHOWN = 10
ROWS_SHOWN = 20
_NOTABLE_SHARE = 0.25  # of the file, before a part that is not bloat earns a note
_NOTABLE_BYTES = 2**20


@dataclass
class _Row:
    tensors: int = 0
    reached: int = 0
    wasted: int = 0


_Rows = dict[tuple[str, str], _Row]  # by top-level key and dtype


def judge(path: Path, contents: Contents, settings: Settings) -> Result:
    rows: _Rows = defaultdict(_Row)
    counter = Counter()
    waste = {storage: _account(storage, rows, counter) for storage in contents.storages}
    wasted = sum(waste.values())
    stored = sum(storage.nbytes for storage in contents.storages)
    findings, notes = [], [*contents.notes, *_remarks(contents, rows)]
    if wasted > settings.max_waste_bytes and wasted > settings.max_waste_share * stored:
        findings.append(_finding(path, waste, stored))
    elif wasted:
        both = f"both {settings.max_waste_share * 100:g}% and {format_bytes(settings.max_waste_bytes)}"
        excuse = f"This passes, because it is not over {both}."
        notes.append(f"{format_bytes(wasted)} is not used by any saved tensor. {excuse}")
    for array in contents.arrays:
        row = rows[_top_level(array.key), "numpy"]
        row.tensors += 1
        row.reached += array.stored_bytes
    metrics = {"file_bytes": contents.file_bytes, "tensor_bytes": stored - wasted, "wasted_bytes": wasted}
    tables = [_breakdown(contents.format, rows)] if rows else []
    draft = Result(str(path), UNDECIDED, metrics=dict(metrics), findings=findings, notes=notes, tables=tables)
    return decide(draft)


def _top_level(key: str) -> str:
    return key.partition(".")[0]


def _account(storage: Storage, rows: _Rows, counter: Counter) -> int:
    """Add a storage to the rows, and return its waste. Shared bytes go to the first key that has them."""
    first = rows[_top_level(storage.key), storage.tensors[0].dtype if storage.tensors else storage.dtype]
    owners: dict[Footprint, tuple[str, str]] = {}
    for tensor in storage.tensors:
        owner = (_top_level(tensor.key), tensor.dtype)
        rows[owner].tensors += 1
        if 0 not in tensor.view.shape:
            owners.setdefault(footprint_of(tensor.view), owner)
    if storage.held_by is not None:
        first.tensors += not storage.tensors
        first.reached += storage.nbytes
        return 0
    reached = unclaimed = storage.nbytes if Footprint(0, storage.nbytes) in owners else counter.union(owners)
    owned = defaultdict(list)
    for footprint, owner in owners.items():
        owned[owner].append(footprint)
    for owner, footprints in owned.items():
        claimed = min(counter.union(footprints), unclaimed) if len(owned) > 1 and unclaimed else unclaimed
        rows[owner].reached += claimed
        unclaimed -= claimed
    first.wasted += storage.nbytes - reached
    return storage.nbytes - reached


def _finding(path: Path, waste: dict[Storage, int], stored: int) -> Finding:
    wasted = sum(waste.values())
    bloated = [storage for storage, size in waste.items() if size]
    worst = heapq.nlargest(WORST_SHOWN, bloated, key=waste.__getitem__)
    retainers = [_describe(storage, waste[storage], path) for storage in worst]
    if rest := len(bloated) - len(worst):
        rest_bytes = wasted - sum(waste[storage] for storage in worst)
        retainers.append(f"{rest:,} more storages, with {format_bytes(rest_bytes)}")
    amount = f"{format_bytes(wasted)} of the {format_bytes(stored)} stored ({wasted / stored:.1%})"
    message = f"{amount} is not used by any saved tensor."
    fix = f"fix the file with: memleak compact {shlex.quote(str(worst[0].path))} OUT"
    hint = f"A view is saved with its whole storage. Save memleak.compact(state) in place of state, or {fix}"
    return Finding("checkpoint_bloat", message, "checkpoint", retainers=retainers, hint=hint)


def _describe(storage: Storage, wasted: int, checkpoint: Path) -> str:
    place = f"storage {excerpt(storage.name, width=40)}"
    if storage.path != checkpoint:
        place += f" in {excerpt(storage.path.name)}"
    if not storage.tensors:
        return f"{place} ({format_bytes(storage.nbytes)}) belongs to no tensor"
    tensor = storage.tensors[0]
    others = len(storage.tensors) - 1
    company = f" and {others:,} more" if others > 1 else f" and {storage.tensors[1].key}" if others else ""
    sizes = f"{format_bytes(storage.nbytes)}, {format_bytes(wasted)} unused"
    return f"{tensor.key} ({tensor.dtype}, shape {list(tensor.view.shape)}){company} -> {place} ({sizes})"


def _remarks(contents: Contents, rows: _Rows) -> Iterator[str]:
    tensors = (tensor for storage in contents.storages for tensor in storage.tensors)
    if empty := [tensor.key for tensor in tensors if tensor.view.shape == (0,) and "float" in tensor.dtype]:
        found = f"Empty tensors: {len(empty):,}, such as {empty[0]}."
        advice = "the weights are in the optimizer shards: gather them with zero_to_fp32.py"
        yield f"{found} Under DeepSpeed ZeRO-3 these are placeholders, and {advice}."
    notable = _NOTABLE_SHARE * contents.file_bytes
    optimizer = sum(row.reached for (key, _), row in rows.items() if "optim" in key.lower() or key == "opt")
    if optimizer > notable:
        purpose = "it is needed to resume training, and can be left out for inference"
        yield f"{format_bytes(optimizer)} is optimizer state. That is not bloat: {purpose}."
    if contents.pickle_bytes > max(notable, _NOTABLE_BYTES):
        arrays = sum(array.stored_bytes for array in contents.arrays)
        of_which = f", of which {format_bytes(arrays)} is NumPy arrays" if arrays else ""
        yield f"{format_bytes(contents.pickle_bytes)} is pickled Python objects, not tensor data{of_which}."


def _breakdown(format_name: str, rows: _Rows) -> Table:
    ranked = sorted(rows.items(), key=lambda item: -item[1].reached - item[1].wasted)
    shown = dict(ranked[:ROWS_SHOWN])
    for (_, dtype), row in ranked[ROWS_SHOWN:]:
        rest = shown.setdefault(("(other keys)", dtype), _Row())
        rest.tensors += row.tensors
        rest.reached += row.reached
        rest.wasted += row.wasted
    title = f"Bytes by top-level key and dtype ({format_name})"
    columns = ["key", "dtype", "tensors", "tensor_bytes", "wasted_bytes"]
    return Table(title, columns, [[*key, row.tensors, row.reached, row.wasted] for key, row in shown.items()])
