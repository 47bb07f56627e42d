"""What `memleak inspect` says about a saved allocator snapshot."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from memleak.capture.kinds import EXPANDABLE, fragmentation_hint
from memleak.checkpoints.formats import opened
from memleak.checkpoints.unpickler import load_inert
from memleak.model.places import Place, Places
from memleak.model.results import UNDECIDED, Finding, Result, Table, decide
from memleak.model.units import format_bytes
from memleak.snapshots.contents import Snapshot
from memleak.system.errors import UsageError

# Every model leaves some gaps. They matter once they are a large part of a large reservation.
_FRAGMENTED_SHARE, _FRAGMENTED_BYTES = 0.2, 256 * 1024**2
_UNTRACED = "(allocated before recording began, or without a stack)"


def load_snapshot(path: Path) -> Snapshot:
    """Read the pickle without running it."""
    with opened(path) as window:
        data = load_inert(window.buffered()).root
    if isinstance(data, list) and data and isinstance(data[0], dict) and "blocks" in data[0]:
        data = {"segments": data}  # from torch.cuda.memory_snapshot()
    if not isinstance(data, dict) or not isinstance(data.get("segments"), list):
        raise UsageError(f"{path} is a plain pickle: neither a checkpoint nor a CUDA allocator snapshot.")
    return Snapshot(data)


def summarise(path: Path, since: Path | None) -> list[Result]:
    """Return a result for each GPU in the snapshot."""
    snapshot, earlier = load_snapshot(path), load_snapshot(since) if since else None
    try:
        results = [_summarise(str(path), snapshot, earlier, device) for device in snapshot.devices()]
    except (LookupError, TypeError, AttributeError) as error:
        names = f"{path} or {since}" if since else path
        raise UsageError(f"{names} is a damaged snapshot ({type(error).__name__}: {error}).") from None
    return results or [decide(Result(str(path), UNDECIDED), doubt="The snapshot holds no memory on any GPU.")]


def _live_by_place(snapshot: Snapshot, device: int, places: Places) -> Counter[Place]:
    sizes: Counter[Place] = Counter()
    for block in snapshot.live_blocks(device):
        sizes[places.of(block.stack)] += block.size
    return sizes


def _table(title: str, column: str, sizes: Mapping[Place, int], places: Places) -> list[Table]:
    rows: list[list[str | int]] = []
    for site in places.sites(sizes):
        rows.append([f"{site.file}:{site.line}" if site.line else site.file, site.function, site.bytes])
    if untraced := sizes.get(Place(None, False)):
        rows.append([_UNTRACED, "", untraced])
    return [Table(title, ["line", "function", column], rows)] if rows else []


def _summarise(name: str, snapshot: Snapshot, earlier: Snapshot | None, device: int) -> Result:
    places = Places(read_source=False)  # the files are another machine's
    totals, live = snapshot.totals(device), _live_by_place(snapshot, device, places)
    reserved, active, gaps = totals["reserved_bytes"], totals["active_bytes"], totals["inactive_split_bytes"]
    pools = snapshot.private_pools(device)
    gaps -= pools.inactive_split
    plain = reserved - active - gaps - pools.idle
    whole, used, split, cached = map(format_bytes, (reserved, active, gaps, plain))
    parts = f"{used} is in use, {split} is in gaps between blocks, and {cached} is plain cache"
    notes = [f"Of {whole} reserved, {parts}."]
    if pools.idle:
        notes.append(
            f"Another {format_bytes(pools.idle)} is held by private pools, of CUDA graphs or a MemPool."
        )
    if not any(place.frame for place in live):
        notes.append("It has no stacks. Call torch.cuda.memory._record_memory_history() before the work.")
    for size, stack in snapshot.out_of_memory_events(device)[-3:]:
        frame = places.of(stack).frame
        where = f" at {frame[0]}:{frame[1]}" if frame else ""
        notes.append(f"A request for {format_bytes(size)} ran out of memory{where}.")
    tables = _table("Live bytes by line", "live_bytes", live, places)
    if earlier is not None:
        grown = live - _live_by_place(earlier, device, places)
        tables = _table("Growth since the earlier snapshot", "grown_bytes", grown, places) + tables
        before = earlier.totals(device)
        changes = (totals[counter] - before[counter] for counter in ("allocated_bytes", "reserved_bytes"))
        allocated, held = (f"{'+' * (change >= 0)}{format_bytes(change)}" for change in changes)
        notes.append(f"Since the earlier snapshot: allocated {allocated}, reserved {held}.")
    draft = Result(name, UNDECIDED, device=f"cuda:{device}", metrics=dict(totals), notes=notes, tables=tables)
    if gaps > _FRAGMENTED_BYTES and gaps > _FRAGMENTED_SHARE * reserved:
        share = f"{gaps / reserved:.0%} of the reserved memory"
        message = f"{split}, or {share}, is in gaps that cannot be released."
        finding = Finding(
            "fragmentation", message, "tensor", draft.device, hint=fragmentation_hint(EXPANDABLE)
        )
        draft = replace(draft, findings=[finding])
    return decide(draft)
